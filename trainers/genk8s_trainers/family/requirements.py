"""Installing a run's locked packages in a pod, once for all the processes of its node."""

import logging
import os
import shutil
import site
import sys
import tempfile
import time
from importlib import invalidate_caches, metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from genk8s_trainers.errors import UserError
from genk8s_trainers.family.pip_process import IndexOutageError, PipError, run_pip
from genk8s_trainers.family.requirements_lock import Lock, Package, read_lock
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import open_store
from genk8s_trainers.utils.cache_dir import cache_folder

log = logging.getLogger(__name__)

PYTHON_VARIABLE = "GENK8S_IMAGE_PYTHON"
"""Tells the client the image's Python, such as 3.11, where that is not the default base's."""
PAUSES_SECONDS = (5.0, 15.0, 45.0)
_WRONG_HASH = "DO NOT MATCH THE HASHES"

# Python reads no .pth file in a folder of PYTHONPATH, but it imports the first sitecustomize that it finds there.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, site, sys

folder = os.path.dirname(__file__)
site.addsitedir(folder)
if hidden := importlib.machinery.PathFinder.find_spec(__name__, [path for path in sys.path if path != folder]):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
"""


def use_requirements(url: str) -> Path:
    """Install the lock that `upload_lock` stored, and make its packages importable here and in our children.

    Call it beside `use_code`, before the user's code is imported and before the fork server starts. Calling it again
    is harmless. It raises `UserError` for what no retry can mend, and another `Genk8sError` if the index stays down.
    """
    run, *key = url.rsplit("/", 2)
    lock = read_lock(open_store(run, RETRY_SECONDS), "/".join(key))
    folder = cache_folder("requirements") / f"{key[-1].partition('.')[0]}-{sys.implementation.cache_tag}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _install(lock, folder)
    _prepend("PYTHONPATH", folder)
    _prepend("PATH", folder / "bin")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        site.addsitedir(str(folder))
        invalidate_caches()
    return folder


def _install(lock: Lock, folder: Path) -> None:
    for leftover in folder.parent.glob(f"{folder.name}.partial*"):
        shutil.rmtree(leftover, ignore_errors=True)
    packages = [package for package in lock.packages if not _is_left_to_image(package)]
    # The pip of a process that was killed may still be writing, so each try has a folder of its own.
    with tempfile.TemporaryDirectory(prefix=f"{folder.name}.partial", dir=folder.parent) as scratch:
        (staged := Path(scratch, "packages")).mkdir()
        if packages:
            log.info("Installing %s", ", ".join(f"{package.name} {package.version}" for package in packages))
            (listing := Path(scratch, "requirements.txt")).write_text("\n".join(map(_line_of, packages)))
            _install_with_retries(lock, listing, staged)
        if any(staged.glob("*.pth")) and not (staged / "sitecustomize.py").exists():
            (staged / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        staged.rename(folder)


def _install_with_retries(lock: Lock, listing: Path, target: Path) -> None:
    arguments = ["--no-deps", "--no-user", "--no-cache-dir", f"--target={target}", f"--requirement={listing}"]
    # The pod's own variables come first, as only they can hold the index's password.
    stored = {f"PIP_{name.upper().replace('-', '_')}": " ".join(values) for name, values in lock.index.items()}
    environment = stored | dict(os.environ)
    for name in stored.keys() & os.environ.keys() - {"PIP_INDEX_URL", "PIP_NO_INDEX"}:
        environment[name] += f" {stored[name]}"
    for pause in (*PAUSES_SECONDS, None):
        try:
            run_pip(["-m", "pip"], arguments, environment)
            return
        except (IndexOutageError, PipError) as error:
            # A download that broke off shows as a wrong hash, so that is believed only on the last try.
            if isinstance(error, PipError) and not (pause is not None and _WRONG_HASH in error.output):
                log.error("%s", error.output.rstrip())
                raise UserError(f"The pod cannot install --requirements: {error}.\n{_fix_for(error, lock)}") from None
            if pause is None:
                raise
            log.warning("Trying again in %g s, after: %s", pause, error)
            time.sleep(pause)


def _fix_for(error: PipError, lock: Lock) -> str:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if error.is_denied:
        return "The index wants a password. Pass --secret with a Secret that sets PIP_INDEX_URL."
    if _WRONG_HASH in error.output:
        return "The file has changed since it was resolved. Name a fixed release or commit, and submit again."
    if python != lock.python:
        return f"They were resolved for Python {lock.python}. Submit again with {PYTHON_VARIABLE}={python} set."
    return "Give pods an index that has it, with --env PIP_INDEX_URL=URL; or change its version, or build an image."


def _is_left_to_image(package: Package) -> bool:
    """Whether the image has this version, or one that its torch was built for, which the client cannot know."""
    try:
        present = metadata.version(package.name)
    except metadata.PackageNotFoundError:
        return False
    if present == package.version:
        return not package.url
    is_torchs = package.name.startswith(("nvidia-", "cuda-")) or any(
        canonicalize_name(needed.name) == package.name and not needed.specifier.contains(package.version, True)
        for torch in metadata.distributions(name="torch")
        for needed in map(Requirement, torch.requires or ())
        if needed.marker is None or needed.marker.evaluate({"extra": ""})
    )
    if is_torchs:
        log.warning("The image's torch needs its own %s %s, so %s is left out.", package.name, present, package.version)
    return is_torchs


def _line_of(package: Package) -> str:
    pin = f"{package.name} @ {package.url}" if package.url else f"{package.name}==={package.version}"
    return " ".join([pin, *(f"--hash={digest}" for digest in package.hashes)])


def _prepend(variable: str, folder: Path) -> None:
    others = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry not in ("", str(folder))]
    os.environ[variable] = os.pathsep.join([str(folder), *others])
