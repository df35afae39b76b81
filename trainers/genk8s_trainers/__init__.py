"""What runs in a pod: the engine, the launcher, the run store and the model families."""

__version__ = "0.1.0"
