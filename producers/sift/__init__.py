"""Picks NCCL's text out of a file, so that nothing else leaves the node."""
