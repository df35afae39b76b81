"""The settings of training data and of evaluation."""

from dataclasses import dataclass

from genk8s_trainers.config.settings import setting


@dataclass
class DataConfig:
    path: str | None = setting(None, "The training data: a path or an s3:// URL.")
    name: str | None = setting(None, "The data set; on a cluster, `data.path` defaults to <bucket>/data/<name>.")
    workers: int = setting(0, "Processes per rank that load batches ahead; 0 loads them in the rank.", minimum=0)
    allow_change: bool = setting(False, "Resume although the data differ from what the run has trained on.")


@dataclass
class EvalConfig:
    every_steps: int | None = setting(None, "Evaluate at multiples of this step and at the end; 0 is off.", minimum=0)
