"""Which files hold the weights at a location, which may be a folder, an index of shards, or one of the shards."""

import json
import posixpath
import re
from pathlib import Path

from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import exists, fetch
from genk8s_trainers.utils.formatting import some_of

_SHARD = re.compile(r"(.+-)(\d{5})(-of-(\d{5})\.\w+)")
_IN_FOLDERS = (
    *("model.safetensors", "*.safetensors.index.json", "*-00001-of-*.safetensors", "*.safetensors"),
    *("*.bin.index.json", "*pytorch_model.bin", "mp_rank_*_model_states.pt"),
)
"""By preference. The last is DeepSpeed's."""


def weight_files(location: str) -> list[Path]:
    """The local files, which are downloaded if need be."""
    path = fetch(location)
    if path.is_dir():
        return weight_files(str(_in_folder(path, location)))
    if path.suffix.lower() == ".json":
        names = _indexed(path, location)
    elif shard := _SHARD.fullmatch(path.name):
        names = [f"{shard[1]}{number:05}{shard[3]}" for number in range(1, int(shard[4]) + 1)]
    else:
        return [path]
    shards = [posixpath.join(posixpath.dirname(location), name) for name in names]
    if missing := next((shard for shard in shards if not exists(shard)), None):
        raise UserError(f"The weights have {len(shards)} shards, and {missing} is missing. Copy or download it again.")
    return list(map(fetch, shards)) or [path]


def _in_folder(folder: Path, location: str) -> Path:
    if (latest := folder / "latest").is_file():
        # DeepSpeed notes here which sub-folder has its newest checkpoint.
        tag = latest.read_text(errors="replace").strip()
        folder = next((child for child in folder.iterdir() if child.name == tag and child.is_dir()), folder)
    for pattern in _IN_FOLDERS:
        names = sorted(path.name for path in folder.glob(pattern) if not path.name.startswith(".") and path.is_file())
        if len(names) > 1:
            raise UserError(f"{location} holds several files of weights: {some_of(names)}. Point to a whole network's.")
        if names:
            return folder / names[0]
    if any(folder.glob("*zero_pp_rank_*_model_states.pt")):
        raise UserError(f"{location} is split by ZeRO stage 3. Join it with its zero_to_fp32.py, and give the result.")
    raise UserError(f"{location} is not a run, and holds no safetensors. Point to the file of weights.")


def _indexed(index: Path, location: str) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        is_index = bool(names) and all(Path(name).name == name for name in names)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        is_index = False
    if not is_index:
        raise UserError(
            f"{location} is not an index of the shards in its folder. Point to the weights or their folder."
        )
    return names
