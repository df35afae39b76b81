"""Watching and controlling the jobs on a cluster."""
