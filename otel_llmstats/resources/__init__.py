"""Detects the job, device pool and service that this process belongs to."""
