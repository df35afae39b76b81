"""Inputs such as data and weights, given as a path or an s3:// URL: checking that they exist, and fetching them."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, cast

from filelock import FileLock

from genk8s_trainers.config import Config
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.forking import checkpoint_at
from genk8s_trainers.store import CLIENT_RETRY_SECONDS, is_remote, open_store
from genk8s_trainers.utils.cache_dir import cache_folder

if TYPE_CHECKING:
    from genk8s_trainers.store.s3 import S3Store

log = logging.getLogger(__name__)

RETRY_SECONDS = 60.0


def usual_data_path(bucket: str, name: str) -> str:
    return f"{bucket.rstrip('/')}/data/{name}"


def sources_and_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Tell further sources from KEY=VALUE. A path may hold an equals sign too, but no key holds a slash."""
    overrides = [word for word in words if "=" in word and "/" not in word.partition("=")[0]]
    return [word for word in words if word not in overrides], overrides


def default_data_path(config: Config, bucket: str | None) -> None:
    """Point a preset that names its data set at that set's usual place in the platform's bucket."""
    if config.data.path is None and config.data.name is not None and bucket:
        config.data.path = usual_data_path(bucket, config.data.name)
    if config.data.prepare_in is None and bucket:
        config.data.prepare_in = usual_data_path(bucket, "prepared")
    if bucket:
        config.use_bucket(bucket.rstrip("/"))


def training_inputs(config: Config, run: Run | None = None) -> dict[str, str | None]:
    """The config's own inputs, those of evaluation during training, and the first weights unless `run` has its own."""
    starting = {} if run and config.starting_inputs() and run.has_begun() else config.starting_inputs()
    return config.inputs() | starting | (scoring_inputs(config) if config.eval.every_steps else {})


def scoring_inputs(config: Config) -> dict[str, str | None]:
    settings = config.eval
    files = {"eval.inception": settings.inception, "eval.reference": settings.reference}
    files["eval.encoder"] = None if is_hub_name(settings.encoder or "") else settings.encoder
    return {key: location for key, location in files.items() if location and settings.count}


def check_inputs(config: Config, run: Run | None = None) -> None:
    """Raise `UserError` unless everything that training reads is there."""
    for key, location in training_inputs(config, run).items():
        advice = advice_on(config, key)
        if location is None:
            raise UserError(f"This preset needs {key}. {advice or f'Add {key}=PATH, with a path or an s3:// URL.'}")
        if not exists(location):
            raise UserError(f"There is nothing at {location}. {advice or f'Put the files there, or correct {key}.'}")
        if key == "init.path":
            check_first_weights(location, config.init.step)


def check_first_weights(location: str, step: WantedStep) -> None:
    """If `location` is a run, check that it has the step. This reads only its index, so the client needs no torch."""
    if (is_remote(location) or Path(location).expanduser().is_dir()) and (run := Run(location)).exists():
        checkpoint_at(run, step)


def advice_on(config: Config | None, key: str) -> str | None:
    """Where to get a missing input, if its section of the config has a method `advice` that says so."""
    section, _, name = key.partition(".")
    advice = getattr(getattr(config, section, None), "advice", None)
    return advice(name) if callable(advice) else None


def exists(location: str) -> bool:
    if not is_remote(location):
        return Path(open_store(location).url).exists()
    store, name = split_url(location)
    return name in store.children() if name else bool(store.children())


def is_hub_name(location: str) -> bool:
    """Whether a pretrained model is named as on the Hugging Face hub, and not as a folder here."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location)) and not Path(location).exists()


def fetch(location: str) -> Path:
    """The local file or folder for an input. What is in S3 is downloaded once a node, however many ranks ask."""
    if not is_remote(location):
        if not exists(location):
            raise nothing_at(location)
        return Path(location).expanduser()
    store, name = split_url(location, RETRY_SECONDS)
    versions = {key: etag for key, (_, etag) in store.listing(name).items()}
    if not versions:
        raise nothing_at(location)
    cache = cache_folder("inputs")
    # Named after what the store holds now, so that a changed input is fetched again.
    folder = cache / hashlib.sha256(json.dumps([store.url, versions]).encode()).hexdigest()[:32]
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            log.info("Fetching %s", location)
            _download(store, list(versions), folder)
    return folder / name


def _download(store: "S3Store", keys: list[str], folder: Path) -> None:
    for leftover in folder.parent.glob(f"{folder.name}.partial*"):
        shutil.rmtree(leftover)
    staged = Path(tempfile.mkdtemp(prefix=f"{folder.name}.partial", dir=folder.parent)).resolve()

    def download(key: str) -> None:
        path = (staged / key).resolve()
        if not path.is_relative_to(staged):
            raise UserError(f"The key {store.url}/{key} points outside its folder. Rename or remove it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        store.download(key, path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(download, keys))
    staged.rename(folder)


def split_url(url: str, retry_seconds: float = CLIENT_RETRY_SECONDS) -> tuple["S3Store", str]:
    """Split a URL into its parent's store and its last part, which is empty for a whole bucket."""
    url = open_store(url).url
    parent, _, name = url.rpartition("/") if url.count("/") > 2 else (url, "", "")
    return cast("S3Store", open_store(parent, retry_seconds)), name


def nothing_at(location: str) -> UserError:
    return UserError(f"There is nothing at {location}. Put the files there, or correct the path.")
