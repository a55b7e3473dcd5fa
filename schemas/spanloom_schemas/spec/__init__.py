"""What people write: jobs, regions, hardware, scenarios, and the settings of gateways and edges."""
