"""Goodput: where all of a run's device time went."""

from collections.abc import Iterable, Mapping
from typing import Any

from genk8s_trainers.runs.attempts import AttemptRecord

PARTS = ("useful", "startup", "data_wait", "checkpoint_stall", "evaluation", "recovery", "redone")


def goodput_of(attempts: Iterable[AttemptRecord]) -> dict[str, Any]:
    """The wall seconds and the device seconds of each part, and the useful share of the latter."""
    seconds, device_seconds = dict.fromkeys(PARTS, 0.0), dict.fromkeys(PARTS, 0.0)
    for record in attempts:
        for part in PARTS:
            spent = record.progress.seconds.get(part, 0.0)
            seconds[part] += spent
            device_seconds[part] += spent * record.claim.world_size
    return {"ratio": useful_share(device_seconds), "seconds": seconds, "device_seconds": device_seconds}


def useful_share(device_seconds: Mapping[str, float]) -> float:
    total = sum(device_seconds.values())
    return device_seconds["useful"] / total if total else 0.0


def describe_goodput(goodput: Mapping[str, Any]) -> str:
    spent = goodput["device_seconds"]
    total = sum(spent.values())
    if not total:
        return "no device time yet"
    shares = ", ".join(f"{part.replace('_', ' ')} {spent[part] / total:.1%}" for part in PARTS if spent[part])
    amount = f"{total / 3600:.1f} device-hours" if total >= 3600 else f"{total:.0f} device-seconds"
    return f"{shares} of {amount}"
