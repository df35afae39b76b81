"""Keeping what `torch.compile` has built in the run, so that a restart on another node does not build it again."""

import contextlib
import hmac
import io
import logging
import os
import platform
import re
import secrets
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock

from genk8s_trainers.data.format import digest_of
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.sampler import MicroBatch
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.store import MissingKeyError, Store
from genk8s_trainers.utils.cache_dir import cache_folder

log = logging.getLogger(__name__)

FORMAT = 1
_SEAL_BYTES = 32


class CompiledCode:
    """The compiler's cache folder as a zip, one for each kind of device and each cut of the batch.

    It is code, and a run may come from anyone. So it is sealed with the job's id and with a key of this machine, and
    is used only by that job or on that machine. torch's own export of the cache lacks the CPU's built kernels.
    """

    def __init__(self, store: Store, job: str, world: World, micro_batches: list[MicroBatch]) -> None:
        self._store = store
        self._folder = cache_folder("compiled") / digest_of(store.url)[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._secrets = (job.encode(), _machine_key())
        kind = [torch.__version__, platform.python_version(), *_hardware(world.device)]
        self._key = f"compiled/v{FORMAT}-{digest_of([*kind, sorted({part.size for part in micro_batches})])[:16]}.bin"
        self._is_keeper = world.gather(self._key).index(self._key) == world.rank
        self._stored: set[str] = set()

    @contextlib.contextmanager
    def reusing(self) -> Iterator[None]:
        """Put it around the first compiled pass. Training goes on if the store refuses."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._folder)
        os.environ["TRITON_CACHE_DIR"] = str(self._folder / "triton")
        self._restore()
        yield
        self._keep()

    def _restore(self) -> None:
        try:
            sealed = self._store.read(self._key)
        except Genk8sError as error:
            if not isinstance(error, MissingKeyError):
                log.warning("The compiled code was not read: %s", error)
            return
        content = sealed[_SEAL_BYTES * len(self._secrets) :]
        seals = [seal in sealed[: -len(content)] for seal in self._seals(content)]
        if not any(seals):
            log.info("The run's compiled code is from another job and machine, so it is built anew.")
            return
        with zipfile.ZipFile(io.BytesIO(content)) as archive, FileLock(self._folder.with_suffix(".lock")):
            # Another rank on this node may be using the files that are there.
            self._unpack(archive, set(archive.namelist()) - self._built())
            self._stored = set(archive.namelist()) if all(seals) else set()

    def _unpack(self, archive: zipfile.ZipFile, names: set[str]) -> None:
        """Unpack each file and then rename it, because a container that is killed here finds the same folder again."""
        with tempfile.TemporaryDirectory(dir=self._folder.parent) as staging:
            for name in names:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(archive.extract(name, staging)).replace(self._folder / name)

    def _keep(self) -> None:
        if not self._is_keeper or (built := self._built()) <= self._stored:
            return
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name in sorted(built):
                with contextlib.suppress(FileNotFoundError):
                    archive.write(self._folder / name, name)
        content = buffer.getvalue()
        try:
            self._store.write(self._key, b"".join([*self._seals(content), content]))
        except Genk8sError as error:
            log.warning("The compiled code was not stored: %s", error)

    def _built(self) -> set[str]:
        files = (path.relative_to(self._folder) for path in self._folder.rglob("*") if path.is_file())
        return {path.as_posix() for path in files if "locks" not in path.parts}

    def _seals(self, content: bytes) -> list[bytes]:
        return [hmac.digest(secret, content, "sha256") for secret in self._secrets]


def _machine_key() -> bytes:
    path = cache_folder("compiled") / "key"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.touch(0o600)
        if not path.read_bytes():
            path.write_bytes(secrets.token_bytes(_SEAL_BYTES))
        return path.read_bytes()


def _hardware(device: torch.device) -> list[str]:
    """Describe the processor. Compiled kernels may use instructions that another one lacks."""
    found = [platform.machine(), torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"]
    with contextlib.suppress(OSError):
        found += re.findall(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    return found
