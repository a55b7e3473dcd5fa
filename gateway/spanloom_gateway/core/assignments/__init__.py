"""The desired state that follows from the applied log: for each edge, and for the fabric driver."""
