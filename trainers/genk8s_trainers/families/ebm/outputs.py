"""Sample a composition in batches, and write the results as files."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from genk8s_trainers.data.images import Pixels
from genk8s_trainers.engine.precision import autocast
from genk8s_trainers.engine.task import File
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.ebm.annealing import anneal
from genk8s_trainers.families.ebm.composition import Composition, Term
from genk8s_trainers.families.ebm.config import EbmConfig
from genk8s_trainers.families.ebm.mcmc import ADJUSTED
from genk8s_trainers.families.ebm.plane import Points, hit_rate, true_points
from genk8s_trainers.families.ebm.schedule import levels_of
from genk8s_trainers.families.ebm.terms import Member, named_terms
from genk8s_trainers.networks.pixels import as_pixels
from genk8s_trainers.utils.progress import LoggedProgress
from genk8s_trainers.viz.charts import scatter_png
from genk8s_trainers.viz.images import GRID_IMAGES, grid, png

log = logging.getLogger(__name__)

_TITLES = {"reverse": "Reverse diffusion", "ula": "ULA", "mala": "MALA", "uhmc": "U-HMC", "hmc": "HMC"}


class ImageSampler:
    def __init__(self, config: EbmConfig, members: Sequence[Member], **changes: object) -> None:
        """`changes` replace settings of `config.sample`."""
        schedule, steps = config.diffusion.noise_schedule, config.diffusion.steps
        changes = {"clip": config.sample.clip and not config.is_plane, **changes}
        self._settings = settings = dataclasses.replace(config.sample, **changes)  # type: ignore[arg-type]
        self._levels = levels_of(schedule, steps, settings.chosen_respacing(steps))
        self._metadata, self._model = members[0]
        self._precision = config.train.precision
        named = named_terms(members, settings.labels)
        self.names, self._terms = [name for name, _ in named], [term for _, term in named]
        if settings.operation != "product" and len(named) < 2:
            raise UserError(
                f"A {settings.operation} needs two terms or more. Give them in sample.labels, or add --with."
            )
        self._takes_classes_in_turn = len(members) == 1 and self._metadata.encoder == "class" and not settings.labels
        self.sampler = settings.sampler
        if self.sampler == "auto":
            mcmc = "hmc" if all(member.model.has_energy for member in members) else "uhmc"
            self.sampler = mcmc if len(named) > 1 or settings.target_acceptance else "reverse"
        if settings.target_acceptance and self.sampler == "uhmc":
            raise UserError(
                "Without an energy there is no acceptance rate to tune. Leave out sample.target_acceptance."
            )
        self._acceptance: list[tuple[int, int, float, float]] = []

    def pixels(self, indices: Sequence[int], labels: Tensor | None = None) -> Iterator[tuple[Tensor, list[str]]]:
        """Yield uint8 batches [count, height, width, 3] with their captions.

        If `labels` are given, each image is drawn from its own label instead of from the composition.
        """
        if labels is None and self._takes_classes_in_turn:
            labels = torch.tensor(indices)[:, None] % len(self._metadata.names)
        size, progress = self._settings.batch, LoggedProgress("Drew", "images")
        for first in range(0, len(indices), size):
            count, terms, captions = min(size, len(indices) - first), self._terms, []
            if labels is not None:
                own = labels[first : first + count].to(self._model.tables.device)
                terms, captions = [Term(self._model, own)], [self._metadata.caption(label) for label in own.tolist()]
            x = self._draw(terms, count, self.sampler)
            progress(first + count, len(indices))
            yield as_pixels(x), captions

    def points(self, count: int, sampler: str) -> Points:
        sizes = [min(self._settings.batch, count - first) for first in range(0, count, self._settings.batch)]
        return torch.cat([self._draw(self._terms, size, sampler) for size in sizes]).double().numpy()

    def image_files(self, indices: range) -> Iterator[File]:
        numbers, shown, labels = iter(indices), list[Pixels](), list[str]()
        for batch, captions in self.pixels(indices):
            for image in batch.numpy():
                yield f"{next(numbers):06}.png", png(image)
            room = GRID_IMAGES - len(shown)
            shown += list(batch.numpy()[:room])
            labels += captions[:room]
        classes = len(self._metadata.names)
        yield "grid.png", png(grid(shown, labels, classes * max(1, 8 // classes) if labels and classes <= 12 else None))
        yield from self._report()

    def point_files(self, indices: range) -> Iterator[File]:
        plotted, operation = self._settings.plot_points * (indices.start == 0), self._settings.operation
        points = self.points(max(len(indices), plotted), self.sampler)
        yield "points.csv", "".join(["x,y\n", *(f"{x:.6f},{y:.6f}\n" for x, y in points[: len(indices)])]).encode()
        yield from self._report()
        if plotted:
            panels = {"Truth": true_points(self.names, operation, plotted)}
            for sampler in dict.fromkeys(("reverse", self.sampler)):
                cloud = points[:plotted] if sampler == self.sampler else self.points(plotted, sampler)
                title = f"{_TITLES[sampler]}: {hit_rate(cloud, self.names, operation):.0%} hit"
                log.info("%s", title)
                panels[title] = cloud
            joint = {"product": " and ", "mixture": " or ", "negation": " and "}[operation]
            names = [*self.names[:-1], "not " * (operation == "negation") + self.names[-1]]
            yield "comparison.png", scatter_png(joint.join(names), panels)

    def _draw(self, terms: Sequence[Term], count: int, sampler: str) -> Tensor:
        noise = torch.randn(count, *self._model.shape, device=self._model.tables.device)
        with self._arithmetic(sampler):
            x, report = anneal(Composition(terms, self._settings), noise, self._levels, sampler, self._settings)
        self._acceptance += [(count, t, float(step), float(rate)) for t, step, rate in report]
        if not (x := x.cpu()).isfinite().all():
            raise UserError(
                f"The {sampler} sampler diverged. Lower sample.step_size or sample.guidance, or train longer."
            )
        return x

    @contextlib.contextmanager
    def _arithmetic(self, sampler: str) -> Iterator[None]:
        """Use full float32 wherever energies are compared, as in bfloat16 their difference is off by several units."""
        is_full = sampler in ADJUSTED or self._settings.operation == "mixture"
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        before = matmul.allow_tf32, cudnn.allow_tf32
        try:
            if is_full:
                matmul.allow_tf32 = cudnn.allow_tf32 = False
            with autocast(self._model.tables.device, self._precision, enabled=not is_full):
                yield
        finally:
            matmul.allow_tf32, cudnn.allow_tf32 = before

    def _report(self) -> Iterator[File]:
        if not self._acceptance:
            return
        chains, levels, _, rates = np.array(self._acceptance).T
        mean, worst = np.average(rates, weights=chains), rates.argmin()
        text = "%s accepted %.0f%% of its moves, and at worst %.0f%%, at level %d."
        log.info(text, _TITLES[self.sampler], 100 * mean, 100 * rates[worst], levels[worst])
        rows = (f"{count},{t},{step:.4g},{rate:.4f}\n" for count, t, step, rate in self._acceptance)
        yield "acceptance.csv", "".join(["chains,level,step_size,rate\n", *rows]).encode()
