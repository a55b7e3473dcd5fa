"""What the API, `--json` and the simulator return, and the small request bodies that only the API takes."""
