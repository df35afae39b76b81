"""Watching and steering the jobs on a cluster."""
