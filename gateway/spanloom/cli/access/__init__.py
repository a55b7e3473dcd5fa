"""The commands for access and audit: API tokens, clusters' credentials, and the log."""
