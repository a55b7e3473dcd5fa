"""The cost model: estimates the communication time of a training step on a placement."""
