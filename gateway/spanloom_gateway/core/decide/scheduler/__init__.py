"""The one scheduler: whose turn it is, and where each job goes. It starts at `loop.schedule`."""
