"""The gateway's traffic with edges outside the log: assignments, heartbeats and health monitors."""
