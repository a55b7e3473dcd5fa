"""Changes to a region's configuration: its file at start-up, `spanloom apply`, and format upgrades."""
