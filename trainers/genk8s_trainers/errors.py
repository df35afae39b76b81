"""The two kinds of failure that are reported as a message, not a traceback."""

import difflib
from collections.abc import Iterable

from genk8s_trainers.secrets import mask


class Genk8sError(Exception):
    """A failure that is fully described by its message. Trying again may help."""

    exit_code = 1

    def __str__(self) -> str:
        return mask(super().__str__())


class UserError(Genk8sError):
    """A mistake that no retry can fix. The message gives the cause and the fix, in one or two lines."""

    exit_code = 2


class MissingGpuError(UserError):
    """This machine lacks a GPU that it should have. In a job that is the node's fault, and another may do better."""


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, Genk8sError) else f"{type(error).__name__}: {error}"


def unknown(kind: str, name: str, known: Iterable[str], hint: str | None = None) -> UserError:
    """The error for a name that does not exist, with the nearest one that does."""
    names, name = sorted(known), mask(name)
    nearest = difflib.get_close_matches(name[:200], names, n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {name[:200]!r}.{suggestion} {hint or 'Choose from: ' + ', '.join(names) + '.'}")
