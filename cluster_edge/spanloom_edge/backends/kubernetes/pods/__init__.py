"""Pure functions that admit a gang, and build its pods, claims, Services and NetworkPolicies."""
