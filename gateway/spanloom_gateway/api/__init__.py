"""The HTTP API and the web console. `server.py` lists the routes; `middleware.py` follows a request."""
