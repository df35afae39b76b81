"""A run's previews over time, as data that a page can embed."""

import base64
import dataclasses
from pathlib import PurePosixPath

from genk8s_trainers.runs import Run
from genk8s_trainers.secrets import mask

MOST_STEPS, MOST_FILES = 6, 4
LARGEST_FILE_BYTES = 4 * 2**20
_LONGEST_TEXT_BYTES = 2000
# SVG and HTML are left out, because they could hold scripts.
_MEDIA_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
}
_TEXTS = (".txt", ".md", ".json", ".csv", ".tsv")


@dataclasses.dataclass
class Preview:
    step: int
    kind: str
    """`image`, `video` or `text`."""
    content: str
    """The text, or a data URL."""


def previews_of(run: Run, most_steps: int = MOST_STEPS) -> dict[str, list[Preview]]:
    """Return the previews by file name, at a few evenly spaced steps that end with the last."""
    steps = run.preview_steps()
    gaps = most_steps - 1
    chosen = sorted({steps[(len(steps) - 1) * n // gaps] for n in range(most_steps)}) if steps and gaps else steps[-1:]
    found: dict[str, list[Preview]] = {}
    for step, keys in run.previews(chosen).items():
        shown = [key for key in keys if PurePosixPath(key).suffix.lower() in (*_MEDIA_TYPES, *_TEXTS)]
        # Files with numbers for names are single samples. A grid shows more, so named files are preferred.
        named = [key for key in shown if not PurePosixPath(key).stem.isdecimal()]
        for key in (named or shown)[:MOST_FILES]:
            found.setdefault(key.split("/", 2)[2], []).append(_read(run, step, key))
    return found


def _read(run: Run, step: int, key: str) -> Preview:
    media_type = _MEDIA_TYPES.get(PurePosixPath(key).suffix.lower())
    if media_type is None:
        return Preview(step, "text", mask(run.store.read_range(key, 0, _LONGEST_TEXT_BYTES).decode(errors="replace")))
    content = run.store.read_range(key, 0, LARGEST_FILE_BYTES + 1)
    if len(content) > LARGEST_FILE_BYTES:
        return Preview(step, "text", f"Too large for this page: {key}")
    return Preview(step, media_type.partition("/")[0], f"data:{media_type};base64,{base64.b64encode(content).decode()}")
