"""The rules of slices: what they accept, how they resize, and how the jobs in them take turns."""
