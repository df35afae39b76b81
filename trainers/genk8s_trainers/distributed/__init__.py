"""The group of processes that share a step, and setting torch up in each of them."""
