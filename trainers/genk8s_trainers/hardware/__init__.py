"""Telling good hardware from bad: a node's check, its network, its pace and its checksums, and the record of them."""
