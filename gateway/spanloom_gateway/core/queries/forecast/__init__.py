"""The order of the queue, and estimates of when its jobs will start."""
