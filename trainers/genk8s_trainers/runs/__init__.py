"""A run as it lies in a store: its attempts, checkpoints, history and logs. Nothing here needs torch."""

from genk8s_trainers.runs.run import Run

__all__ = ["Run"]
