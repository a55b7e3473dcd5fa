"""The commands that show and change a running region: its capacity, tenants, health and drains."""
