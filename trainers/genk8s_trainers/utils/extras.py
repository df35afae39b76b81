"""Telling the user which optional extra installs a package that is missing."""

import contextlib
import shlex
import sys
from collections.abc import Iterator

from genk8s_trainers.errors import UserError


def missing_extra(module: str, extra: str) -> UserError:
    # In the environment that has genk8s, pip keeps that copy and only adds the extra, however it was installed.
    command = shlex.join([sys.executable, "-m", "pip", "install", f"genk8s[{extra}]"])
    return UserError(f"This needs {module}, which is not installed. Add it with: {command}")


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Put this around an import of what the extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or "a package", extra) from None
