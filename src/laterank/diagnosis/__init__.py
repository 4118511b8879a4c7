"""Walks from a slow job to the host to log in to."""
