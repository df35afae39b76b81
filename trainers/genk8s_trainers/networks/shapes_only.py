"""Building pretrained networks without their files of weights, for a plan, which needs only their shapes."""

import contextlib
import contextvars
from collections.abc import Iterator

_needs_weights = contextvars.ContextVar("needs_weights", default=True)
needs_weights = _needs_weights.get


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    token = _needs_weights.set(False)
    try:
        yield
    finally:
        _needs_weights.reset(token)
