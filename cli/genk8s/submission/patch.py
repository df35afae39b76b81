"""The pod patch: the escape hatch for whatever has no flag. The job chart merges by the same rules."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from genk8s_trainers.config.files import MAX_BYTES, read_config_file
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.secrets import holds_secret, is_secret_variable
from genk8s_trainers.utils.text import decode_text

OWN_CONTAINER = "worker"
"""What a patch calls our container, whose real name depends on the kind of job."""

_MOST_VALUES = 20_000


def read_patch(path: Path) -> dict[str, Any]:
    try:
        # This call only checks size, depth and syntax. It returns every value as text, so the file is parsed again
        # below.
        read_config_file(path)
    except UserError as error:
        raise UserError(str(error).replace("--config", "--pod-patch").replace("config file", "patch")) from None
    text = decode_text(path.read_bytes()[:MAX_BYTES], str(path))
    try:
        patch = json.loads(text) if re.match(r'\s*{\s*"', text) else yaml.safe_load(text) or {}
    except (ValueError, yaml.YAMLError):
        raise _not_plain(path) from None
    _check_size(patch, path)
    for key, value in patch.items():
        if key not in ("metadata", "spec"):
            raise unknown(f"key in {path}:", str(key), ("metadata", "spec"), "A patch holds metadata, spec or both.")
        if not isinstance(value, dict):
            raise UserError(f"{key} in {path} must hold `key: value` lines.")
    containers = patch.get("spec", {}).get("containers", [])
    if "containers" in patch.get("spec", {}) and not _is_named_list(containers):
        raise UserError(f"spec.containers in {path} must list containers by name; ours is called {OWN_CONTAINER}.")
    for container in containers:
        if container["name"] != OWN_CONTAINER and "image" not in container:
            raise UserError(f"Container {container['name']} in {path} has no image. Ours is called {OWN_CONTAINER}.")
        if "volumeMounts" in container and not _is_named_list(container["volumeMounts"]):
            raise UserError(f"volumeMounts in {path} must list mounts by name.")
    if not isinstance(patch.get("metadata", {}).get("labels", {}), dict):
        raise UserError(f"metadata.labels in {path} must hold `key: value` lines.")
    try:
        # Dates and numeric keys become text, as they do for Kubernetes.
        plain: dict[str, Any] = json.loads(json.dumps(patch, default=str, allow_nan=False))
    except (TypeError, ValueError):
        raise _not_plain(path) from None
    _refuse_secrets(plain, "", path)
    return plain


def _refuse_secrets(value: Any, place: str, path: Path) -> None:
    is_secret = isinstance(value, str) and holds_secret(value)
    if isinstance(value, dict) and place.endswith(".env") and "value" in value:
        place = str(value.get("name"))
        is_secret = is_secret_variable(place, "" if value["value"] is None else str(value["value"]))
    if is_secret:
        raise UserError(f"{path} would show {place} to all who can read the job. Put it in a Secret; pass --secret.")
    if isinstance(value, dict):
        for key, item in value.items():
            _refuse_secrets(item, f"{place}.{key}" if place else key, path)
    elif isinstance(value, list):
        for item in value:
            _refuse_secrets(item, place, path)


def _not_plain(path: Path) -> UserError:
    return UserError(f"{path} holds a value that is not plain YAML or JSON. Check --pod-patch.")


def _check_size(patch: Any, path: Path) -> None:
    """Count the values, because YAML aliases let a small file expand to a huge one."""
    waiting, seen = [patch], 0
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            seen += len(value)
            waiting += value.values() if isinstance(value, dict) else value
        if seen > _MOST_VALUES:
            raise UserError(f"{path} holds more than {_MOST_VALUES} values, too many for a pod. Check --pod-patch.")


def apply_patch(base: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    """Maps merge, lists of named items merge by name, null removes a key, and anything else replaces."""
    merged = dict(base)
    for key, change in patch.items():
        present = merged.get(key)
        if change is None:
            merged.pop(key, None)
        elif isinstance(present, dict) and isinstance(change, dict):
            merged[key] = apply_patch(present, change)
        elif isinstance(present, list) and _is_named_list(present) and _is_named_list(change):
            items = {item["name"]: item for item in present}
            for item in change:
                items[item["name"]] = apply_patch(items[item["name"]], item) if item["name"] in items else item
            merged[key] = list(items.values())
        else:
            merged[key] = change
    return merged


def _is_named_list(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in value)
    )
