"""Sweeps: one JSON file and ordinary runs, which any number of pods or commands train together."""
