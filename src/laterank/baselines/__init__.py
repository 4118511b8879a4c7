"""nccl-tests results: reading them, and comparing against them."""
