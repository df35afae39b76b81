"""Telling a failure of a GPU from one of the code that runs on it."""

import re

# CUDA's texts. Illegal accesses, assertions and full memory are left out, since code causes those on any node.
_SIGNS = re.compile(
    "uncorrectable ECC error|uncorrectable NVLink error|hardware stack error|unspecified launch failure"
    "|CUDA error: unknown error|CUDA unknown error|busy or unavailable|GPU is lost"
)


def is_device_error(text: str) -> bool:
    return _SIGNS.search(text) is not None
