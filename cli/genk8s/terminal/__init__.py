"""Runs, jobs and progress as text for a terminal."""
