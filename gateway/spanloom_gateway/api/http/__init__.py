"""HTTP plumbing that all routes share: the route and call types, errors, and the OpenAPI document."""
