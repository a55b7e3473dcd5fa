"""Keeps what workers print, for both backends."""
