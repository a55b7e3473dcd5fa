"""What the log stores: events, the records and hashes that hold them, and snapshots."""
