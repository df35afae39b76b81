"""`genk8s prepare`, on the user's machine or in a pod."""

import dataclasses
from typing import Any

from genk8s_trainers.batch.processes import configure_process
from genk8s_trainers.data.prepare import BROKEN, Preparation
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.store import open_store
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.progress import Progress


@dataclasses.dataclass
class Prepare:
    family: str
    settings: dict[str, Any]
    source: str
    out: str

    def __call__(self, progress: Progress | None = None) -> dict[str, Any]:
        family = find_family(self.family)
        config = family.restore(self.settings)
        config.data.path = self.source
        preparer = family.load_task().preparer(config)
        if preparer is None:
            raise UserError(f"{family.name} has no preparer: it reads its data as they are. Give data.path to `run`.")
        device = configure_process(config.train)
        manifest = Preparation(preparer, self.source, config.data).run(self.out, device, progress)
        shards = [shard for split in manifest["splits"].values() for shard in split["shards"]]
        return {
            "out": open_store(self.out).url,
            **{key: manifest[key] for key in ("kind", "fingerprint", "broken", "info")},
            **{split: manifest["splits"][split]["count"] for split in (TRAIN, HELD_OUT)},
            "shards": len(shards),
            "bytes": sum(shard["size"] for shard in shards),
        }

    @staticmethod
    def describe(report: dict[str, Any]) -> str:
        classes = report["info"].get("classes")
        of_classes = f" of {counted(len(classes), 'class', 'classes')}" if isinstance(classes, list) else ""
        text = (
            f"{report['out']} holds {counted(report[TRAIN], 'sample')}{of_classes} and {report[HELD_OUT]} held out, "
            f"in {counted(report['shards'], 'shard')} ({report['bytes'] / 2**20:.1f} MiB)."
        )
        if report["broken"]:
            text += f" Skipped {counted(report['broken'], 'broken item')}; see {report['out']}/{BROKEN}."
        return text
