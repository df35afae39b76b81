"""What `submit` checks before a GPU is held, and `doctor` reports of a cluster."""
