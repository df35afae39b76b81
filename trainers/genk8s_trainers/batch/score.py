"""`genk8s eval`, on the user's machine or in a pod."""

import dataclasses
import logging
import math
import time
from typing import Any

from genk8s_trainers.batch.shared_job import Report, SharedJob, StoredModel
from genk8s_trainers.data.format import digest_of
from genk8s_trainers.distributed.work_sharing import Sharing
from genk8s_trainers.engine.evaluation import Evaluator
from genk8s_trainers.errors import UserError
from genk8s_trainers.inference.load import Trained
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.scores import REPORT_FORMAT, REPORTS
from genk8s_trainers.store import StoreError, open_store
from genk8s_trainers.utils.progress import LoggedProgress, Progress

log = logging.getLogger(__name__)

_TITLES = {
    "loss": "held-out loss",
    "fd_dinov2": "FD-DINOv2",
    "fid": "FID",
    "sfid": "sFID",
    "inception_score": "IS",
    "inception_precision": "FID precision",
    "inception_recall": "FID recall",
}


@dataclasses.dataclass
class Score:
    model: StoredModel
    shared_dir: str
    cache: str | None = None
    """Where the features of real images are kept, if not on this machine."""

    def __call__(self, progress: Progress | None = None) -> Report:
        progress = progress or LoggedProgress("Scored", "batches")
        return SharedJob(self.shared_dir).hold(
            self.model, lambda trained, sharing: self._score(trained, sharing, progress)
        )

    def _score(self, trained: Trained, sharing: Sharing, progress: Progress) -> Report:
        if (settings := trained.task.config.eval).inception and not settings.count:
            log.warning("eval.count is 0, so no image is drawn for FID. Set it, as in eval.count=50000.")
        cache = open_store(self.cache, RETRY_SECONDS) if self.cache else None
        result = Evaluator(trained.task, trained.model, trained.world.device, sharing, progress, cache).run()
        run, config = Run(self.model.run, RETRY_SECONDS), dataclasses.asdict(trained.task.config)
        if not result.scores:
            raise UserError(
                f"There is nothing to score: this {run.family} run has no held-out samples and no images to compare. "
                "Check data.held_out and eval.count, or give the family `load_held_out`."
            )
        report = {
            "format": REPORT_FORMAT,
            "step": trained.step,
            "scores": {name: value if math.isfinite(value) else None for name, value in result.scores.items()},
            "sweep": result.sweep,
            "counts": result.counts,
            "settings": {section: config[section] for section in ("eval", "sample")},
        }
        if trained.changed_code:
            # Scores from edited code must not replace those from the code that trained.
            report["changed_code"] = config["changed_code"] = trained.changed_code
        key = f"{REPORTS}{trained.step:010d}-{digest_of(config)[:8]}.json"
        try:
            run.store.write_json(key, report | {"time": time.time()})
        except StoreError as error:
            log.warning("The scores were not stored with the run: %s", error)
            return report | {"out": None}
        return report | {"out": f"{run.url}/{key}"}

    @staticmethod
    def describe(report: Report) -> str:
        counts = report["counts"]
        used = [f"{counts['held_out']} held-out samples"] if counts["held_out"] else []
        used += [f"{counts['drawn']} drawn and {counts['real']} real images"] if counts["drawn"] else []
        lines = [f"Step {report['step']}{', on ' if used else ''}{', '.join(used)}:"]
        lines += [_row([_TITLES.get(name, name), value]) for name, value in report["scores"].items()]
        if report["sweep"]:
            names = sorted(report["sweep"][0], key=lambda name: name != "guidance")
            lines += ["", _row([_TITLES.get(name, name) for name in names])]
            lines += [_row([row[name] for name in names]) for row in report["sweep"]]
        return "\n".join(lines + ([f"Stored in {report['out']}"] if report["out"] else []))


def _row(cells: list[Any]) -> str:
    texts = ("not finite" if cell is None else cell if isinstance(cell, str) else f"{cell:.5g}" for cell in cells)
    return "".join(f"  {text:<14}" for text in texts).rstrip()
