"""Turns commands and scheduling rounds into events, starting at `record.next_record`. It changes no state."""
