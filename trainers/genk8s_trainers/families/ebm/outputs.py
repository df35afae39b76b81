"""Sample a composition in batches, and write the results as files."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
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
from genk8s_trainers.families.ebm.terms import Member, mixture_turns, named_terms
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
        if settings.shares and len(settings.shares) != len(named):
            raise UserError(f"sample.shares needs one number for each term, in this order: {', '.join(self.names)}.")
        self._shares = (settings.shares or [1.0] * len(named)) if settings.mixes_by_shares else None
        is_unasked = len(members) == 1 and not settings.labels
        self.takes_labels = is_unasked and self._metadata.encoder != "none"
        """Whether the settings leave the labels open, for the caller to give."""
        self._takes_classes_in_turn = (
            is_unasked and self._metadata.encoder == "class" and not config.model.upscale_factor
        )
        self.sampler = settings.sampler
        if self.sampler == "auto":
            mcmc = "hmc" if all(member.model.has_energy for member in members) else "uhmc"
            self.sampler = mcmc if (len(named) > 1 and not self._shares) or settings.target_acceptance else "reverse"
        if settings.target_acceptance and self.sampler == "uhmc":
            raise UserError(
                "Without an energy there is no acceptance rate to tune. Leave out sample.target_acceptance."
            )
        self._acceptance: list[tuple[int, int, float, float]] = []

    def pixels(
        self, indices: Sequence[int], labels: Tensor | None = None, small: Tensor | None = None
    ) -> Iterator[tuple[Tensor, list[str]]]:
        """Yield uint8 batches [count, height, width, 3] with their captions.

        If `labels` are given, each image is drawn from its own label instead of from the composition. An upsampler
        needs a `small` image for each.
        """
        if labels is None and self._takes_classes_in_turn:
            labels = torch.tensor(indices)[:, None] % len(self._metadata.names)
        size, progress = self._settings.batch, LoggedProgress("Drew", "images")
        turns = self._turns(indices)
        for first in range(0, len(indices), size):
            part, captions = slice(first, first + size), []
            given = None if small is None else small[part].to(self._model.tables.device)
            if labels is None:
                x = self._compose(turns[part], self.sampler, given)
                captions = [self.names[turn] for turn in turns[part]] if self._shares else []
            else:
                own = labels[part].to(self._model.tables.device)
                x = self._draw([Term(self._model, own)], len(own), self.sampler, given)
                captions = [self._metadata.caption(label) for label in own.tolist()]
            progress(first + len(x), len(indices))
            yield as_pixels(x), captions

    def points(self, count: int, sampler: str, first: int = 0) -> Points:
        batches = np.split(self._turns(range(first, first + count)), range(size := self._settings.batch, count, size))
        return torch.cat([self._compose(turns, sampler) for turns in batches]).double().numpy()

    def _turns(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        return mixture_turns(numbers, self._shares) if self._shares else np.zeros(len(numbers), np.int64)

    def _compose(self, turns: NDArray[np.int64], sampler: str, small: Tensor | None = None) -> Tensor:
        """Draw a batch of the composition. In a mixture, `turns` says from which term each sample comes."""
        if not self._shares:
            return self._draw(self._terms, len(turns), sampler, small)
        places = [np.flatnonzero(turns == turn).tolist() for turn in range(len(self._terms))]
        parts = [
            self._draw([term], len(own), sampler, None if small is None else small[own])
            for term, own in zip(self._terms, places, strict=True)
            if own
        ]
        return torch.cat(parts)[np.argsort(np.concatenate(places)).tolist()]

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
        yield from self.report()

    def point_files(self, indices: range) -> Iterator[File]:
        plotted, operation = self._settings.plot_points * (indices.start == 0), self._settings.operation
        points = self.points(max(len(indices), plotted), self.sampler, indices.start)
        yield "points.csv", "".join(["x,y\n", *(f"{x:.6f},{y:.6f}\n" for x, y in points[: len(indices)])]).encode()
        yield from self.report()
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

    def _draw(self, terms: Sequence[Term], count: int, sampler: str, small: Tensor | None = None) -> Tensor:
        factor = self._model.settings.upscale_factor or 1
        shape = self._model.shape if small is None else (3, *(factor * side for side in small.shape[2:]))
        noise = torch.randn(count, *shape, device=self._model.tables.device)
        settings = dataclasses.replace(self._settings, operation="product") if self._shares else self._settings
        with self._arithmetic(sampler):
            target = functools.partial(Composition(terms, settings), small=small)
            x, report = anneal(target, noise, self._levels, sampler, settings)
        self._acceptance += [(count, t, float(step), float(rate)) for t, step, rate in report]
        if not (x := x.cpu()).isfinite().all():
            raise UserError(
                f"The {sampler} sampler diverged. Lower sample.step_size or sample.guidance, or train longer."
            )
        return x

    @contextlib.contextmanager
    def _arithmetic(self, sampler: str) -> Iterator[None]:
        """Use full float32 wherever energies are compared, as in bfloat16 their difference is off by several units."""
        is_full = sampler in ADJUSTED or (self._settings.operation == "mixture" and not self._shares)
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        before = matmul.allow_tf32, cudnn.allow_tf32
        try:
            if is_full:
                matmul.allow_tf32 = cudnn.allow_tf32 = False
            with autocast(self._model.tables.device, self._precision, enabled=not is_full):
                yield
        finally:
            matmul.allow_tf32, cudnn.allow_tf32 = before

    def report(self) -> Iterator[File]:
        if not self._acceptance:
            return
        chains, levels, _, rates = np.array(self._acceptance).T
        mean, worst = np.average(rates, weights=chains), rates.argmin()
        text = "%s accepted %.0f%% of its moves, and at worst %.0f%%, at level %d."
        log.info(text, _TITLES[self.sampler], 100 * mean, 100 * rates[worst], levels[worst])
        rows = (f"{count},{t},{step:.4g},{rate:.4f}\n" for count, t, step, rate in self._acceptance)
        yield "acceptance.csv", "".join(["chains,level,step_size,rate\n", *rows]).encode()
