"""Node health, sampled without root."""
