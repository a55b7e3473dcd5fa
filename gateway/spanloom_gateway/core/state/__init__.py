"""What the log has made. Only `evolve` changes it; `region.RegionState` is the root."""
