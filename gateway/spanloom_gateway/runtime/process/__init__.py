"""Process-level helpers: errors, asyncio tasks, forks and garbage collection."""
