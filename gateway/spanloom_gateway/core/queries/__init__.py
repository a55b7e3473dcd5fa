"""Read-only questions about the state: the API's views, explanations and dry runs.

A query that could name a job takes a `Reader`, and leaves out what that reader may not see.
"""
