"""How the best checkpoint is asked for, in settings and on the command line."""

import re
from typing import Final, Literal

from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import quoted

BEST: Final = "best"
WantedStep = int | Literal["best"] | None
"""A checkpoint's step, the one that `checkpoint.keep_best` has kept, or None for the newest."""

_HIGHER_IS_BETTER = {
    "acc",
    "accuracy",
    "f1",
    "hit",
    "inception",
    "iou",
    "precision",
    "psnr",
    "recall",
    "reward",
    "ssim",
    "usage",
}


def parse_step(text: str) -> int | Literal["best"]:
    if text == BEST:
        return BEST
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise UserError(f"--step is a checkpoint's step or `best`, not {quoted(text)}.")
    return int(text)


def is_higher_better(name: str) -> bool:
    """What a score's name suggests."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    return bool(words & _HIGHER_IS_BETTER) and not words & {"loss", "error"}
