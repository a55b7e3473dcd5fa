"""Reconciles the gateway's assignments with what the backend runs. Start at `reconciler`."""
