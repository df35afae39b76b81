"""What the name of a script's file says about it."""

import posixpath
import re

_WEIGHTS = re.compile(r"\.(bin|ckpt|distcp|msgpack|npz|pickle|pkl|pt|pth|safetensors|tar)(\W|$)", re.IGNORECASE)
_LOG = re.compile(
    r"\.(csv|err|gif|jpe?g|jsonl|log|mp4|out|png|svg|tsv|wav|webp)$|tfevents|(^|/)(wandb|mlruns)/"
    r"|(^|[/_.-])(logs?|stdout|stderr)([_.-][^/]*)?$",
    re.IGNORECASE,
)


def is_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(posixpath.basename(path)))


def is_log(path: str) -> bool:
    """Whether it is a log or a preview, from which no script resumes."""
    return bool(_LOG.search(path)) and not is_weights(path)


def is_text_log(path: str) -> bool:
    """Whether it grows by lines, so that it is whole at the end of each."""
    return path.lower().endswith((".csv", ".err", ".jsonl", ".log", ".out", ".tsv"))


def without_numbers(path: str) -> str:
    return re.sub(r"\d+", "#", path)
