"""Tells the addresses that an operator has set what happens to a tenant's jobs."""
