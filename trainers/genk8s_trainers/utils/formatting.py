"""Quantities and values in words, for logs and reports."""

import reprlib
from collections.abc import Mapping
from typing import Any

from genk8s_trainers.secrets import mask_values


def quoted(value: object) -> str:
    """A user's value, shortened for a message. It is masked first, as part of a secret would not be recognised."""
    return reprlib.repr(mask_values(value))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"


def describe_network(network: Mapping[str, Any]) -> str:
    return f"{network['transport']}, at {network['bytes_per_second'] / 1e9:.3g} GB/s among {network['ranks']} ranks"


def binary_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{size:.0f} B"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def some_of(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
