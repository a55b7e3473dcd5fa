"""Turns stored entries into state, for the live gateway and for offline replay."""
