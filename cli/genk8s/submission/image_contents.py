"""What the project's images hold, as `images/pin.py` recorded it in `image_contents.json`."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from genk8s_trainers import __version__
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.requirements import PYTHON_VARIABLE

RECORD = Path(__file__).with_suffix(".json")
DEFAULT_PYTHON = "3.12"
"""That of the Dockerfile's default BASE_IMAGE."""
# The default base has these beside its torch, at versions that the project does not pin.
MODULES_OF_BASE = frozenset(
    {"cuda", "nvidia", "pip", "pkg_resources", "setuptools", "torchaudio", "torchvision", "triton"}
)


@dataclasses.dataclass(frozen=True)
class ImagePackage:
    version: str
    modules: list[str]
    optional: list[str]
    """The requirements of its extras. Its other requirements are in the image."""


def image_packages(image: str | None) -> dict[str, ImagePackage]:
    """By name. Any image that runs genk8s, such as a user's own, has about what the image `base` has."""
    record = json.loads(RECORD.read_text())
    names = [*record["layers"]["torch"], *record["layers"]["common"], *record["layers"].get(image, ())]
    own = ImagePackage(__version__, ["genk8s", "genk8s_trainers"], record["optional"])
    return {name: ImagePackage(**record["packages"][name]) for name in names} | {"genk8s": own}


def is_known_image(image: str | None) -> bool:
    return image in json.loads(RECORD.read_text())["layers"]


def image_python() -> str:
    python = os.environ.get(PYTHON_VARIABLE) or DEFAULT_PYTHON
    if not re.fullmatch(r"3\.\d\d", python):
        raise UserError(f"{PYTHON_VARIABLE} is {python!r}. Give the image's version of Python, such as 3.11.")
    return python


def modules_among(files: Iterable[str]) -> list[str]:
    """The top-level names that a wheel with these files makes importable."""
    paths = [re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", file).split("/") for file in files]
    # A .pth file may put one of the wheel's folders on the path.
    depth = 2 if any(path[0].endswith(".pth") for path in paths) else 1
    names = {re.sub(r"\.(pyc?|(.*\.)?so)$", "", part) for path in paths for part in path[:depth]}
    return sorted(name for name in names if name.isidentifier() and "__" not in name)
