"""The API's routes, by subject, and the helpers that only they use."""
