"""Queues and places the workloads that people apply with kubectl, and submits their SpanloomJobs."""
