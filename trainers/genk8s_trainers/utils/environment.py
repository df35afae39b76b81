"""Keeping the environment of a process that is not ours."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def keeping_environment() -> Iterator[None]:
    """Undo changes to the variables. Torch and other libraries set some as they are imported."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})
