"""The rules of services: what they accept, and how many replicas of which revision should exist."""
