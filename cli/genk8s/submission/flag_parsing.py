"""Reading the small notations of `submit`'s flags, and refusing what Kubernetes would refuse later."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

from genk8s.cluster.labels import GPU, MOST_NODES
from genk8s_trainers.errors import UserError
from genk8s_trainers.secrets import holds_secret, is_secret_variable
from genk8s_trainers.store import is_remote
from genk8s_trainers.utils.formatting import quoted

_OBJECT_NAME = r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
_LABEL_VALUE = r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"({_OBJECT_NAME}/)?{_LABEL_VALUE}"
# A value in TorchX's -cfg cannot hold "=".
_IS = "[=:]"
_EFFECTS = "NoSchedule|PreferNoSchedule|NoExecute"


def _match(pattern: str, text: str, flag: str, wanted: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
        return found
    raise UserError(f"{flag} cannot be {quoted(text)}. Write {wanted}.")


def node_range(text: str) -> tuple[int, int]:
    wanted = f"N or MIN:MAX with 1 <= MIN <= MAX <= {MOST_NODES}"
    found = _match(r"(\d{1,9})(?::(\d{1,9}))?", text, "--nodes", wanted)
    least, most = int(found[1]), int(found[2] or found[1])
    if not 1 <= least <= most <= MOST_NODES:
        raise UserError(f"--nodes cannot be {text}. Write {wanted}.")
    return least, most


def at_least(minimum: int, value: int, flag: str) -> int:
    if not minimum <= value < 2**31:
        raise UserError(f"{flag} cannot be {value}. Write a whole number from {minimum} up.")
    return value


def cores(text: str) -> str:
    return _match(r"(\d{1,9}(\.\d{1,3})?m?)?", text, "--cpu", "a number of cores, such as 8 or 500m")[0]


def memory(text: str) -> str:
    # Kubernetes would read 64 as bytes and 64m as thousandths of one.
    return _match(r"(\d{1,9}(\.\d{1,3})?[MGT]i?)?", text, "--memory", "an amount with its unit, such as 64Gi")[0]


def image(text: str) -> str:
    return _match(r"(\w[-\w.:@]*(/[-\w.:@]+)*)?", text, "--image", "a reference such as registry/name:tag")[0]


def object_name(text: str, flag: str) -> str:
    return _match(_OBJECT_NAME, text, flag, "the name of a Kubernetes object: lower-case letters, digits, - and .")[0]


def label_value(text: str, flag: str) -> str:
    return _match(_LABEL_VALUE, text, flag, "up to 63 letters, digits, -, _ and .")[0]


def environment(pairs: Iterable[str]) -> dict[str, str]:
    variables = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        _match(r"[A-Za-z_]\w*=", name + equals, "--env", "NAME=VALUE")
        if is_secret_variable(name, value):
            raise UserError(f"--env would show {name} to all who can read the job. Put it in a Secret; pass --secret.")
        variables[name] = value
    return variables


def node_selector(pairs: Iterable[str]) -> dict[str, str]:
    found = (
        _match(rf"(?P<key>{_LABEL_KEY}){_IS}(?P<value>({_LABEL_VALUE})?)", pair, "--node-selector", "LABEL=VALUE")
        for pair in pairs
    )
    return {pair["key"]: pair["value"] for pair in found}


def resources(pairs: Iterable[str]) -> dict[str, str]:
    name = rf"{_OBJECT_NAME}/{_LABEL_VALUE}|hugepages-\w+|ephemeral-storage"
    pattern = rf"(?P<name>{name}){_IS}(?P<amount>[1-9]\d{{0,14}}([KMGT]i|[kMGT])?)"
    found = (_match(pattern, pair, "--resource", "NAME=AMOUNT, such as vpc.amazonaws.com/efa=4") for pair in pairs)
    amounts = {pair["name"]: pair["amount"] for pair in found}
    if GPU in amounts:
        raise UserError(f"Ask for {GPU} with --gpus, which also sets the number of processes.")
    return amounts


def toleration(text: str) -> dict[str, Any]:
    """A taint as `kubectl taint` writes it. What is left out matches anything."""
    pattern = rf"(?P<key>{_LABEL_KEY})(=(?P<value>{_LABEL_VALUE}))?(:(?P<effect>{_EFFECTS}))?"
    found = _match(pattern, text, "--toleration", f"KEY[=VALUE][:{_EFFECTS}]")
    given = {field: value for field, value in found.groupdict().items() if value}
    return given | {"operator": "Equal" if found["value"] else "Exists"}


def volume(text: str) -> dict[str, Any]:
    found = _match(
        rf"(?P<claim>{_OBJECT_NAME}):(?P<path>(/[^:/]+)+)/?(?P<ro>:ro)?", text, "--volume", "CLAIM:/PATH[:ro]"
    )
    return {"claim": found["claim"], "path": found["path"], "readOnly": bool(found["ro"])}


def location(text: str) -> str:
    """Normalise a path or URL, so that two jobs on the same run can be recognised by comparing strings."""
    if is_remote(text):
        bucket, *parts = text[len("s3://") :].split("/")
        if "@" in bucket or ("@" in text and ":" in bucket) or ("?" in text and holds_secret(text)):
            raise UserError("An s3:// URL cannot hold credentials. Put them in a Secret, and pass --secret.")
        _match(r"[-\w.]+", bucket, "The bucket's name", "s3://bucket/prefix")
        return "/".join(["s3:/", bucket, *filter(None, parts)])
    if "://" in text:
        raise UserError(f"{text.split('://')[0]}:// URLs are not supported. Use s3://bucket/prefix.")
    return posixpath.normpath(text) if text else ""
