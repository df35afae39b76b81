"""Scoring a model. Each batch seeds itself, so the scores do not depend on how many processes share the work."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn

from genk8s_trainers.distributed.work_sharing import OverRanks, Sharing
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.batches import on_device
from genk8s_trainers.engine.datasets import Dataset, as_dataset
from genk8s_trainers.engine.held_out import load_held_out
from genk8s_trainers.engine.previews import evaluating
from genk8s_trainers.engine.seeding import seed_all, seed_of
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.scoring.distances import FEWEST
from genk8s_trainers.scoring.judge import Judge, distance_at, main_distance, picture_scores
from genk8s_trainers.scoring.reference import Reference
from genk8s_trainers.store import Store, open_store
from genk8s_trainers.utils.cache_dir import cache_folder

Indices = NDArray[np.int64]


@dataclasses.dataclass
class Evaluation:
    scores: dict[str, float]
    """With several guidance scales, the scores at the scale with the lowest distance."""
    sweep: list[dict[str, float]]
    counts: dict[str, int]


def evaluator_of(task: Task[Any], model: nn.Module, world: World, on_progress: Callable[[], None]) -> "Evaluator":
    return Evaluator(task, model, world.device, OverRanks(world), lambda *_: on_progress())


def evaluate(task: Task[Any], model: nn.Module, world: World, on_progress: Callable[[], None]) -> dict[str, float]:
    """Evaluate during training. All ranks must call this together."""
    result, settings = evaluator_of(task, model, world, on_progress).run(), task.config.eval
    return result.scores | {
        distance_at(settings, row["guidance"]): row[main_distance(settings)] for row in result.sweep
    }


class Evaluator:
    def __init__(
        self,
        task: Task[Any],
        model: nn.Module,
        device: torch.device,
        sharing: Sharing,
        progress: Callable[[int, int], None],
        cache: Store | None = None,
    ) -> None:
        """`progress` is told the batches done and their total. `cache` keeps the features of real images."""
        self._task, self._model, self._device, self._sharing, self._progress = task, model, device, sharing, progress
        self._cache = cache or open_store(str(cache_folder("features")))
        self._settings, self._seed = task.config.eval, task.config.sample.seed
        self._done = self._total = 0

    @functools.cached_property
    def _sets(self) -> tuple[Dataset | None, Dataset | None]:
        """The held-out samples and the real images."""
        held_out = load_held_out(self._task) if self._settings.held_out_count else None
        seed_all(self._seed, "evaluation")
        settings, real = self._settings, None
        if settings.count:
            real = Reference(settings.reference) if settings.reference else self._open(self._task.load_real_pictures)
        if settings.count and settings.inception and real is None:
            raise UserError("This family has no real images for FID. Add eval.reference, or set eval.inception=null.")
        if real is not None and len(real) < FEWEST and (len(real) or not settings.reference):
            raise UserError(f"Scoring needs {FEWEST} real images, not {len(real)}. Add some, or set eval.count=0.")
        return held_out, real

    def _open(self, hook: Callable[[], Any]) -> Dataset | None:
        return None if (given := hook()) is None else as_dataset(given, self._task.collate, hook.__name__)

    def load_inputs(self) -> None:
        """Open the data and fetch the networks that score images."""
        if self._sets[1] is not None:
            _ = self._judge

    @functools.cached_property
    def _judge(self) -> Judge:
        real = self._sets[1]
        return Judge(self._settings, real if isinstance(real, Reference) else None)

    def try_one_batch(self, wanted: str = "") -> set[str]:
        """Run the family's hooks once, on this process alone, and return the names of the scores.

        The `score` hook may take long, so it runs only to look for a `wanted` name that nothing else gives.
        """
        (held_out, real), names = self._sets, set[str]()
        with evaluating(self._model):
            if held_out:
                indices = np.arange(min(len(held_out), self._settings.batch))
                names.update(self._task.measure(self._model, on_device(_batch(held_out, indices), self._device)))
            if real is not None:
                with self._judging():
                    self._drawn_features(None, np.arange(min(self._task.drawn_count(), self._settings.batch)))
                names.update(picture_scores(self._settings))
            if wanted and wanted not in names:
                names.update(json.loads(self._score(0)))
        return names

    def run(self) -> Evaluation:
        task, settings, (held_out, real) = self._task, self._settings, self._sets
        counts = {
            "held_out": 0 if held_out is None else min(len(held_out), settings.held_out_count),
            "real": 0 if real is None else len(real) if settings.reference else min(len(real), settings.count),
            "drawn": 0 if real is None else task.drawn_count(),
        }
        sizes = [counts["held_out"], counts["real"], *[counts["drawn"]] * (len(settings.guidance) or 1)]
        self._total = sum(-(-size // settings.batch) for size in sizes)
        with evaluating(self._model):
            scores = self._measure(held_out, counts["held_out"]) if held_out else {}
            rows = self._compare(real, counts["real"], counts["drawn"]) if real is not None else []
            scores |= json.loads(self._sharing.map("score", 1, self._score)[0])
        best = min(rows, key=lambda row: row[main_distance(settings)]) if rows else {}
        return Evaluation(scores | best, rows if settings.guidance else [], counts)

    def _measure(self, dataset: Dataset, count: int) -> dict[str, float]:
        def sums(indices: Indices) -> bytes:
            means = self._task.measure(self._model, on_device(_batch(dataset, indices), self._device))
            return json.dumps(
                {name: float(torch.as_tensor(mean).detach()) * len(indices) for name, mean in means.items()}
            ).encode()

        batches = [json.loads(result) for result in self._map("held-out", "held-out", _spread(dataset, count), sums)]
        return {name: sum(batch[name] for batch in batches) / count for name in batches[0]}

    def _score(self, _: int) -> bytes:
        seed_all(self._seed, "score")
        return json.dumps({name: float(value) for name, value in self._task.score(self._model).items()}).encode()

    def _compare(self, dataset: Dataset, real_count: int, drawn_count: int) -> list[dict[str, float]]:
        rows = []
        with self._judging():
            work = functools.partial(self._real_features, dataset)
            real = self._map("real", "real", _spread(dataset, real_count), work) if real_count else []
            for number, guidance in enumerate(self._settings.guidance or [None]):
                work = functools.partial(self._drawn_features, guidance)
                drawn = self._map(f"drawn-{number}", "drawn", np.arange(drawn_count), work)
                (row,) = self._sharing.map(f"distance-{number}", 1, functools.partial(self._distances, real, drawn))
                rows.append(json.loads(row) | ({} if guidance is None else {"guidance": guidance}))
        return rows

    @contextlib.contextmanager
    def _judging(self) -> Iterator[None]:
        self._judge.to(self._device)
        try:
            yield
        finally:
            # Training goes on, and needs the GPU's memory.
            self._judge.cpu()

    def _real_features(self, dataset: Dataset, indices: Indices) -> bytes:
        pixels = _checked(_batch(dataset, indices)["pixels"], len(indices), "load_real_pictures").cpu().contiguous()
        # The key is a digest of the pixels, so no change of data, crop or tokenizer can bring back the wrong features.
        digest = xxhash.xxh3_128_hexdigest(pixels.numpy().data)
        key = f"v1-{self._judge.identity}/{digest}-{'x'.join(map(str, pixels.shape))}.safetensors"
        with contextlib.suppress(Genk8sError, safetensors.SafetensorError):
            safetensors.torch.load(content := self._cache.read(key))
            return content
        content = self._features(pixels)
        with contextlib.suppress(Genk8sError):
            self._cache.write(key, content)
        return content

    def _drawn_features(self, guidance: float | None, indices: Indices) -> bytes:
        pixels = self._task.draw_pictures(self._model, indices, guidance)
        return self._features(_checked(pixels, len(indices), "draw_pictures"))

    def _features(self, pixels: Tensor) -> bytes:
        features = self._judge(pixels.to(self._device))
        return safetensors.torch.save({kind: values.cpu().contiguous() for kind, values in features.items()})

    def _distances(self, real: list[bytes], drawn: list[bytes], _: int) -> bytes:
        return json.dumps(self._judge.scores(self._joined(real), self._joined(drawn))).encode()

    def _joined(self, stored: list[bytes]) -> dict[str, Tensor]:
        batches = list(map(safetensors.torch.load, stored))
        kinds = batches[0] if batches else ()
        return {kind: torch.cat([batch[kind] for batch in batches]).to(self._device) for kind in kinds}

    def _map(self, name: str, noise: str, indices: Indices, work: Callable[[Indices], bytes]) -> list[bytes]:
        """`work` on each batch of `indices`. Calls with the same `noise` draw the same random numbers."""
        batches = np.split(indices, range(self._settings.batch, len(indices), self._settings.batch))

        def do(number: int) -> bytes:
            seed_all(self._seed, noise, number)
            result = work(batches[number])
            self._progress(self._done + number + 1, self._total)
            return result

        results = self._sharing.map(name, len(batches), do)
        self._done += len(batches)
        return results


def _spread(dataset: Dataset, count: int) -> Indices:
    """Choose the same samples each time, spread over the whole set because it may be sorted by class."""
    return np.sort(np.random.default_rng(0).choice(len(dataset), count, replace=False))


def _batch(dataset: Dataset, indices: Indices) -> Any:
    return dataset.batch(indices, np.random.default_rng(seed_of("evaluation", int(indices[0]))))


def _checked(pixels: Tensor, count: int, hook: str) -> Tensor:
    if pixels.dtype != torch.uint8 or pixels.ndim != 4 or (len(pixels), pixels.shape[-1]) != (count, 3):
        raise UserError(
            f"{hook} gave {pixels.dtype} {list(pixels.shape)}. Make it give torch.uint8 [{count}, height, width, 3]."
        )
    return pixels
