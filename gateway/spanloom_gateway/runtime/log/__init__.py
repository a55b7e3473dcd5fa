"""The log in NATS JetStream: connecting, reading, applying and fenced writing."""
