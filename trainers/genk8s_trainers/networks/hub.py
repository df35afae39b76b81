"""Fetch a model's files from the Hugging Face hub. A node downloads each once, and transient errors are retried."""

import hashlib
import logging
import random
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.utils.cache_dir import cache_folder

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 15.0
_KNOWN_SECONDS = 600.0
"""For this long, a node does not ask again which commit of a model is the newest."""


class HubError(Genk8sError):
    """The hub did not deliver. It says nothing about whether the model exists."""


class HubRefusal(UserError):
    """The hub refused the request. The message holds only the reason, and the caller adds which setting to correct."""


class HubModel:
    """Fetches files one by one, because in an outage `snapshot_download` returns whatever part of a model is cached."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._revision: str | None = None
        config = self._download("config.json")
        if config is None:
            raise HubRefusal("the hub has no such model, or the model has no config.json.")
        self.folder = config.parent
        # Pin the commit, so that all other files come from the same version as the config.
        self._revision = self.folder.name

    def first_of(self, *files: str) -> Path | None:
        """One of these files, from the cache if any is there. None only if the hub has said that it has none."""
        from huggingface_hub import try_to_load_from_cache

        cached = {file: try_to_load_from_cache(self._name, file, revision=self._revision) for file in files}
        if path := next((path for path in cached.values() if isinstance(path, str)), None):
            return Path(path)
        # The cache also remembers which files a commit lacks.
        return next(filter(None, (self._download(file) for file, known in cached.items() if known is None)), None)

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import constants, errors

        deadline, pause = None, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return self._download_for_node(file)
            except errors.HFValidationError:
                raise HubRefusal("that is neither a folder nor a valid name on the hub.") from None
            except Exception as error:
                # The hub library's HTTP backends share no base class for their errors.
                status = next(_statuses(error), None)
                if status == 404:
                    return None
                if status in (401, 403):
                    raise HubRefusal(
                        f"the hub answered {status}, so the name is wrong or the model needs an HF_TOKEN with access."
                    ) from None
                if constants.HF_HUB_OFFLINE:
                    raise HubRefusal(f"HF_HUB_OFFLINE is set, and its {file} is not in the cache.") from None
                # Report only the kind of failure, because the library's message may quote a signed URL.
                cause = error.__cause__ or error
                reason = f"it answered {status}" if status else getattr(cause, "strerror", None) or type(cause).__name__
            deadline = deadline or time.monotonic() + RETRY_SECONDS
            if time.monotonic() + pause > deadline:
                raise HubError(
                    f"Cannot fetch {file} of {self._name} from the model hub: {reason}. "
                    "Try again later; without access to the hub, give the model as a folder or an s3:// URL."
                )
            log.warning("Retrying to fetch %s of %s from the model hub: %s", file, self._name, reason)
            time.sleep(pause * (0.5 + random.SystemRandom().random() / 2))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _download_for_node(self, file: str) -> Path | None:
        """The hub limits the requests of an address, which a whole cluster may share. So one rank asks for its node."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        asked = cache_folder("hub") / hashlib.sha256(self._name.encode()).hexdigest()[:32]
        asked.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(asked.with_suffix(".lock")):
            is_known = self._revision or (asked.exists() and time.time() - asked.stat().st_mtime < _KNOWN_SECONDS)
            if is_known and (cached := try_to_load_from_cache(self._name, file, revision=self._revision)):
                return Path(cached) if isinstance(cached, str) else None
            path = Path(hf_hub_download(self._name, file, revision=self._revision))
            if not self._revision:
                asked.touch()
            return path


def _statuses(error: BaseException | None) -> Iterator[int]:
    """Yield the HTTP statuses in an error's chain of causes.

    The library wraps most of them in an error about its cache.
    """
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            yield status
        error = error.__cause__
