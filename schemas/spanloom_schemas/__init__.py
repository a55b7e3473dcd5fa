"""The types that the gateway, the edges and the clients share, and the parser of the files that hold them."""
