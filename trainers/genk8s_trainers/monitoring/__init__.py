"""Measuring a run, and showing it to Prometheus and to experiment trackers."""
