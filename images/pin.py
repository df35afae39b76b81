"""Write images/requirements/, and the client's record of it, from pyproject.toml and requirements.lock.

Run it in the project's environment.
"""

import json
import re
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from genk8s.submission.image_contents import modules_among

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "images/requirements"
BAKE_FILE = ROOT / "images/docker-bake.hcl"
CONTENTS_FILE = ROOT / "cli/genk8s/submission/image_contents.json"
HEADER = "# Written by `make image-requirements`.\n"


def requirement_files() -> dict[str, str]:
    """The text of each file. Each is a layer of the image, and lists only what the layers below it lack."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    pins = {canonicalize_name(Requirement(line).name): line for line in lines if line and not line.startswith("#")}

    def declared(name: str, extra: str) -> Iterable[str]:
        if name != project["name"]:
            return metadata.requires(name) or []
        return project["optional-dependencies"][extra] if extra else project["dependencies"]

    def needed_by(root: str) -> set[str]:
        seen: set[tuple[str, str]] = set()
        waiting = [Requirement(root)]
        while waiting:
            requirement = waiting.pop()
            name = canonicalize_name(requirement.name)
            # What the lock lacks is left to pip: the CUDA libraries of a torch build that needs them.
            if name not in pins and name != project["name"]:
                continue
            for extra in {"", *requirement.extras}:
                if (name, extra) not in seen:
                    seen.add((name, extra))
                    children = map(Requirement, declared(name, extra))
                    waiting += [c for c in children if c.marker is None or c.marker.evaluate({"extra": extra})]
        return {name for name, _ in seen} & pins.keys()

    torch, common = needed_by("torch"), needed_by("genk8s[train]")
    layers = {"torch": torch, "common": common - torch}
    # The image `base` is for families that arrive with `submit --code`.
    for family in ("base", *project["entry-points"]["genk8s.families"]):
        extra = family if family in project["optional-dependencies"] else "train"
        layers[family] = needed_by(f"genk8s[{extra}]") - common
    return {f"{layer}.txt": HEADER + "".join(f"{pins[n]}\n" for n in sorted(names)) for layer, names in layers.items()}


def contents(layers: dict[str, str]) -> str:
    """What the client needs to resolve `--requirements` beside an image, and to check imports against it."""
    pins = {Path(file).stem: [line.split("==") for line in text.splitlines()[1:]] for file, text in layers.items()}
    packages = {}
    for name, version in (pin for layer in pins.values() for pin in layer):
        installed = metadata.distribution(name)
        optional = sorted(str(Requirement(text)) for text in installed.requires or () if re.search("extra *==", text))
        modules = modules_among(file.as_posix() for file in installed.files or ())
        packages[canonicalize_name(name)] = {"version": version, "modules": modules, "optional": optional}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    record = {
        "layers": {layer: [canonicalize_name(name) for name, _ in listed] for layer, listed in pins.items()},
        "optional": [f'{text}; extra == "{extra}"' for extra, texts in extras.items() for text in texts],
    }
    # One line for each package keeps the file short, and its changes readable.
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(packages[name])}" for name in sorted(packages))
    return f'{json.dumps(record)[:-1]},\n"packages": {{\n{lines}\n}}}}\n'


def generated_files() -> dict[Path, str]:
    """The requirements, the client's record of them, and the bake file with the same families."""
    layers = requirement_files()
    files = {FOLDER / name: text for name, text in layers.items()}
    families = json.dumps(sorted({path.stem for path in files} - {"torch", "common"}))
    files[CONTENTS_FILE] = contents(layers)
    return files | {BAKE_FILE: re.sub(r"family = \[.*?\]", f"family = {families}", BAKE_FILE.read_text())}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
