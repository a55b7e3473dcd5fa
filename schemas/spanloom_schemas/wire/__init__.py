"""What processes send each other outside the log: over NATS, to the fabric driver, and as traces."""
