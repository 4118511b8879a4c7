"""Seeded, simulated training jobs with their ground truth."""
