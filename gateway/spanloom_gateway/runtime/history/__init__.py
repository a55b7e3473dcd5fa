"""The log's past: snapshots, archiving and purging, restoring, and replay for queries."""
