"""`genk8s prepare`, on the user's machine or in a pod."""

import dataclasses
import tempfile
from collections.abc import Sequence
from typing import Any

from genk8s_trainers.batch.processes import configure_process
from genk8s_trainers.batch.survey import contact_sheet, describe_survey, survey
from genk8s_trainers.config import Config
from genk8s_trainers.data import HELD_OUT, TRAIN, Preparer, Source
from genk8s_trainers.data.outputs import CONTACT_SHEET
from genk8s_trainers.data.prepare import BROKEN, Preparation
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import open_store
from genk8s_trainers.utils.cache_dir import cache_folder
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.progress import Progress


@dataclasses.dataclass
class Prepare:
    family: str
    settings: dict[str, Any]
    source: str
    out: str
    more_sources: Sequence[str] = ()

    def __call__(self, progress: Progress | None = None) -> dict[str, Any]:
        config, preparer = self._preparer()
        device = configure_process(config.train)
        source = Source(self.source, *self.more_sources, settings=config.data)
        preparation = Preparation(preparer, source, config.data)
        manifest = preparation.run(self.out, device, progress)
        store = open_store(self.out, RETRY_SECONDS)
        has_sheet = CONTACT_SHEET in store.children()
        if not has_sheet and (sheet := contact_sheet(preparer, source, preparation.items)):
            store.write(CONTACT_SHEET, sheet)
            has_sheet = True
        broken = (store.read_json(BROKEN) or {}).get("broken", []) if manifest["broken"] else []
        shards = [shard for split in manifest["splits"].values() for shard in split["shards"]]
        return {
            "out": store.url,
            **{key: manifest[key] for key in ("kind", "fingerprint", "broken", "info")},
            **{split: manifest["splits"][split]["count"] for split in (TRAIN, HELD_OUT)},
            "shards": len(shards),
            "bytes": sum(shard["size"] for shard in shards),
            "source": survey(source, preparation.items, [item["name"] for item in broken]),
            "contact_sheet": f"{store.url}/{CONTACT_SHEET}" if has_sheet else None,
        }

    def dry_run(self) -> dict[str, Any]:
        """List the source, and read only the contact sheet's images. The sheet goes to the cache, not to `out`."""
        config, preparer = self._preparer()
        source = Source(self.source, *self.more_sources, settings=config.data, is_quick=True)
        items, path = Preparation(preparer, source, config.data).items, None
        if sheet := contact_sheet(preparer, source, items):
            (folder := cache_folder("scratch")).mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(suffix=f"-{CONTACT_SHEET}", dir=folder, delete=False) as file:
                file.write(sheet)
            path = file.name
        return {"source": survey(source, items), "contact_sheet": path}

    def _preparer(self) -> tuple[Config, Preparer]:
        family = find_family(self.family)
        config = family.restore(self.settings)
        config.data.path = self.source
        preparer = family.load_task().preparer(config)
        if preparer is None:
            raise UserError(f"{family.name} has no preparer: it reads its data as they are. Give data.path to `run`.")
        return config, preparer

    @staticmethod
    def describe(report: dict[str, Any]) -> str:
        lines = describe_survey(report["source"])
        lines += [f"Contact sheet: {report['contact_sheet']}"] if report["contact_sheet"] else []
        if "out" not in report:
            return "\n".join([*lines, "This was a dry run: nothing was prepared, and broken files are not yet known."])
        text = (
            f"{report['out']} holds {counted(report[TRAIN], 'sample')} and {report[HELD_OUT]} held out, "
            f"in {counted(report['shards'], 'shard')} ({report['bytes'] / 2**20:.1f} MiB)."
        )
        if report["broken"]:
            text += f" Skipped {counted(report['broken'], 'broken item')}; see {report['out']}/{BROKEN}."
        return "\n".join([*lines, text])
