"""The commands that submit, follow and change jobs, services and slices."""
