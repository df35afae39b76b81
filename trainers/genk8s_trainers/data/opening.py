"""Open whatever `data.path` points to."""

import logging
from pathlib import Path

from genk8s_trainers.config import Config
from genk8s_trainers.data.format import MANIFEST
from genk8s_trainers.data.prepare import MARK, Preparation
from genk8s_trainers.data.preparer import Preparer, check_settings
from genk8s_trainers.data.reader import PreparedData
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import is_remote, open_store
from genk8s_trainers.utils.cache_dir import cache_folder

log = logging.getLogger(__name__)


def open_data(config: Config, preparer: Preparer) -> PreparedData:
    """Open the data at `data.path`. Raw files are prepared first, and all processes that call this share that work."""
    location = config.data.path
    if location is None:
        raise UserError("This needs data. Add data.path=PATH, with a path or an s3:// URL.")
    if not is_prepared(location):
        if _has(location, MARK):
            raise UserError(f"{location} is only partly prepared. Run the same `genk8s prepare` again to finish it.")
        preparation = Preparation(preparer, location, config.data)
        place = config.data.prepare_in or str(cache_folder("prepared"))
        raw, location = location, f"{place.rstrip('/')}/{preparation.identity[:24]}"
        if not is_prepared(location):
            log.info("Preparing %s in %s", raw, location)
            # The client imports this package too, and has no torch.
            from genk8s_trainers.distributed.world import pick_device, place_from_environment

            preparation.run(location, pick_device(config.train.device, place_from_environment()[2]))
    data = PreparedData(location, config.data.cache_gib)
    if data.kind != preparer.kind:
        raise UserError(
            f"{location} holds prepared {data.kind}, but this family trains on {preparer.kind}. "
            "Run `genk8s prepare` for this family on the source files."
        )
    check_settings(["value_range"], config.data, {"value_range": [], **data.recipe}, location)
    preparer.check_recipe(data.recipe, location)
    for split in (data.train, data.held_out):
        split.fields = preparer.batched(split.fields, location)
    return data


def is_prepared(location: str) -> bool:
    return _has(location, MANIFEST)


def _has(location: str, key: str) -> bool:
    store = open_store(location, RETRY_SECONDS)
    if not is_remote(location):
        return Path(store.url, key).is_file()
    return store.read_json(key) is not None
