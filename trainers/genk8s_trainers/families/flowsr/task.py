"""The flowsr family's `Task`, through which the engine trains, samples and scores it."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from genk8s_trainers.config.lpips import SMALLEST_SIDE
from genk8s_trainers.data import SourceFile
from genk8s_trainers.data.images import Pixels, ValueRange, on_white
from genk8s_trainers.engine.batches import on_device, scalars_in
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.seeding import seed_of
from genk8s_trainers.engine.task import Batch, File, IndexedTask, MadeUpData
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr.config import SMALLEST_SCORED, FlowSrConfig, FlowSrSampleConfig
from genk8s_trainers.families.flowsr.convert import original_settings, original_tensors
from genk8s_trainers.families.flowsr.datasets import Crops, training_crops, validation_crops
from genk8s_trainers.families.flowsr.degrading import enlarged, shrunk
from genk8s_trainers.families.flowsr.model import Flow
from genk8s_trainers.families.flowsr.outputs import LARGEST_SIDE, MOST_ROWS, ComparisonGrid
from genk8s_trainers.families.flowsr.prepare import TilePreparer
from genk8s_trainers.families.flowsr.restoring import Restoration, noise_at
from genk8s_trainers.families.flowsr.teacher import TEACHER_PREFIX, read_teacher, student_of
from genk8s_trainers.families.flowsr.transparency import colours_of, with_alpha_of
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.networks.pixels import as_images, blank_pixels
from genk8s_trainers.scoring.fidelity import psnr, ssim
from genk8s_trainers.scoring.lpips import Lpips
from genk8s_trainers.viz.images import GRID_IMAGES, grid, png, readable_files
from genk8s_trainers.viz.upscaled_files import GRID_FILE, input_files, result_names

log = logging.getLogger(__name__)

_NOT_EXPORTED = ("input", "prompts", "ema")


class FlowSrTask(IndexedTask[FlowSrConfig]):
    preparer = staticmethod(TilePreparer)
    import_settings = staticmethod(original_settings)

    @classmethod
    def derive(cls, config: FlowSrConfig) -> dict[str, Tensor]:
        return read_teacher(config) if config.distill.teacher else {}

    @classmethod
    def derive_imported(cls, config: FlowSrConfig, weights: Weights) -> dict[str, Tensor]:
        if config.fm_model.distilled and not config.distill.teacher:
            weights.notes.append("This student can sample. To train it too, import it with distill.teacher=RUN.")
        is_carried = weights.derived and weights.settings.get("distill.teacher") == config.distill.teacher
        return dict(weights.derived) if is_carried else cls.derive(config)

    @classmethod
    def made_up_data(cls, config: FlowSrConfig) -> MadeUpData | None:
        if config.data.path is None and config.data.builtin:
            return None
        labels = {} if config.model.num_classes is None else {"labels": 0}
        teacher = Flow(config).state_dict(prefix=TEACHER_PREFIX) if config.fm_model.distilled else {}
        return MadeUpData({"pixels": blank_pixels(config.data.image_size), **labels}, teacher)

    @functools.cached_property
    def _train(self) -> Crops:
        return training_crops(self.config)

    @functools.cached_property
    def _held_out(self) -> Crops:
        data = self.config.data
        if data.path is None and data.builtin is None and data.val_path is None:
            raise UserError(
                "This run has no images of its own. Add --input IMAGES to upscale yours, "
                "or data.val_path=IMAGES to degrade and restore sharp ones."
            )
        return validation_crops(self.config)

    @functools.cached_property
    def _lpips(self) -> Lpips | None:
        return Lpips(self.config.lpips, "alex").load() if self.config.ir.calc_LPIPS else None

    def load_data(self) -> Dataset:
        self.config.check_trainable()
        if self.config.eval.every_steps:
            # Load LPIPS now, so that wrong weights fail at the start rather than at the first validation.
            _ = self._lpips
        crops = self._train
        # Likewise, open the validation images now, in case data.val_path is wrong.
        _ = self._held_out
        return crops

    def load_held_out(self) -> Dataset | None:
        return self._held_out or None

    def build_model(self) -> nn.Module:
        return student_of(self.config, self.derived) if self.derived else Flow(self.config)

    def decays(self, name: str, parameter: nn.Parameter) -> bool:
        return True

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        clean, ours = as_images(batch["pixels"]), self._restoration(model, batch)
        results = {"": ours.images(), "_bicubic": enlarged(ours.small, self.config.ir, "bicubic")}
        scores = {"nfe": torch.tensor(ours.calls)}
        if self.derived or not self.config.fm_model.distilled:
            scores["loss"] = scalars_in(model(batch["pixels"], batch.get("labels"), batch.get("small")))["loss"]
        if isinstance(model.teacher, Flow):
            scores |= _distances_to_teacher(results[""], dataclasses.replace(ours, model=model.teacher))
        if ours.calls > 1:
            one_step = dataclasses.replace(ours.sample, use_ode_sampler="one_step")
            results["_n1"] = dataclasses.replace(ours, sample=one_step).images()
        # Score each image without its padding, but keep the minimum size that SSIM and LPIPS need.
        sides = batch["sides"].clamp(min=SMALLEST_SIDE["alex"] if self._lpips else SMALLEST_SCORED)
        each = collections.defaultdict(list)
        for number, (height, width) in enumerate(sides.tolist()):
            window = np.s_[number : number + 1, :, :height, :width]
            for suffix, images in results.items():
                for name, value in self._compare(images[window], clean[window]).items():
                    each[name + suffix].append(value)
        return {name: torch.cat(each[name]).mean() for name in sorted(each)} | scores

    def _compare(self, images: Tensor, clean: Tensor) -> dict[str, Tensor]:
        scores = {"psnr": psnr(images, clean, 2, eps=1e-10), "ssim": ssim(images + 1, clean + 1, 2)}
        return scores | ({"lpips": self._lpips.to(clean.device)(images, clean)} if self._lpips else {})

    def _restoration(self, model: nn.Module, batch: Batch) -> Restoration:
        """Degrade clean images, ready to restore them. Each image's noise depends on its number, not on its batch."""
        assert isinstance(model, Flow)
        seeds = [seed_of(self.config.sample.seed, number) for number in batch["numbers"].tolist()]
        small = as_images(batch["small"]) if "small" in batch else shrunk(as_images(batch["pixels"]), self.config.ir)
        noise = noise_at(seeds, "small", slice(0, small.shape[2]), slice(0, small.shape[3])).to(small.device)
        return Restoration(
            model, self.config.sample, small + self.config.ir.sigma_y * noise, seeds, batch.get("labels")
        )

    def load_real_pictures(self) -> Dataset:
        return self._shown

    def drawn_count(self) -> int:
        count = super().drawn_count()
        return count if self.config.is_unconditional else min(count, len(self._shown))

    def draw_pictures(self, model: nn.Module, indices: NDArray[np.int64], guidance: float | None) -> Tensor:
        assert isinstance(model, Flow)
        # These are spread over the set, which may be sorted by class.
        numbers = indices * len(self._shown) // self.drawn_count()
        batch = self._shown.batch(numbers, np.random.default_rng(0)) | {"numbers": torch.tensor(indices)}
        return self._restoration(model, on_device(batch, model.device)).pixels()

    def preview(self, model: nn.Module, batch: Batch) -> Iterator[File]:
        assert isinstance(model, Flow)
        count = self.config.preview.count
        if self.config.is_unconditional:
            files = self._of_noise(model, range(count))
        else:
            # Restore only what the grid shows, because training waits for the preview.
            crops = dataclasses.replace(self._shown, size=min(self._shown.size, LARGEST_SIDE))
            files = self._of_crops(model, crops, range(min(count, MOST_ROWS, len(crops))))
        return (file for file in files if file[0] == GRID_FILE)

    def usual_count(self) -> int:
        if self.config.sample.input is not None:
            return len(self._input_files)
        count = super().usual_count()
        return count if self.config.is_unconditional else min(count, len(self._shown))

    def sample(self, model: nn.Module, count: int) -> Iterator[File]:
        if self.config.sample.input is not None and count < len(self._input_files):
            log.warning("Taking the first %d of %d images. For more, raise --count.", count, len(self._input_files))
        return super().sample(model, count)

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        assert isinstance(model, Flow)
        dial = self.config.sample.one_step_t
        if self.config.fm_model.distilled:
            log.info("A student takes one step, at sample.one_step_t=%g, whatever the sampler's settings.", dial)
        elif dial != FlowSrSampleConfig().one_step_t:
            log.warning("sample.one_step_t has no effect, as this model is no student.")
        if self.config.sample.input is not None:
            return self._of_input(model, indices)
        if self.config.is_unconditional:
            return self._of_noise(model, indices)
        return self._of_crops(model, self._shown, indices)

    def has_distinct_parts(self) -> bool:
        return self.config.sample.input is not None

    @functools.cached_property
    def _input_files(self) -> list[SourceFile]:
        assert self.config.sample.input is not None
        return input_files(self.config.sample.input, self.config.ir.scale)

    def _of_input(self, model: Flow, indices: range) -> Iterator[File]:
        config, sheet = self.config, ComparisonGrid(self.config.ir)
        if config.is_unconditional:
            raise UserError("This model draws from noise alone, so it cannot upscale. Leave out --input.")
        if config.model.num_classes and config.sample.label is None:
            raise UserError(
                f"This model needs the images' class. Add sample.label=N, below {config.model.num_classes}."
            )
        labels = None if config.sample.label is None else torch.tensor([config.sample.label], device=model.device)
        names, files = result_names(self._input_files, config.ir.scale), self._input_files[indices.start : indices.stop]
        value_range = ValueRange(config.data.value_range, self._input_files)
        has_more = len(files) < len(self._input_files)
        for file, image in readable_files(files, value_range, may_be_thin=True, has_more=has_more, keep_alpha=True):
            log.info("Upscaling %r from %dx%d", file.name, *image.size)
            small = as_images(colours_of(image)[None])
            # All files use the same seed, so that a result depends on neither the file's name nor the other files.
            result = Restoration(model, config.sample, small, [config.sample.seed], labels).pixels()[0].numpy()
            large = with_alpha_of(image, Image.fromarray(result))
            shown = as_images(torch.from_numpy(np.array(on_white(image)))[None])[0]
            sheet.add(shown, {"flowsr": np.asarray(on_white(large))})
            yield names[file.name], png(np.asarray(large))
        if sheet.rows and indices.start == 0:
            yield GRID_FILE, sheet.png()

    @property
    def _shown(self) -> Crops:
        """The crops that previews and samples show: held-out ones if there are any, and otherwise training ones."""
        return self._held_out or dataclasses.replace(self._held_out, records=self._train.records, is_random=True)

    def _of_crops(self, model: Flow, crops: Crops, indices: range) -> Iterator[File]:
        sheet = ComparisonGrid(self.config.ir)
        for numbers in self._batches(indices):
            batch = crops.batch(numbers % len(crops), np.random.default_rng(0)) | {"numbers": torch.tensor(numbers)}
            restoration = self._restoration(model, on_device(batch, model.device))
            columns = restoration.small, restoration.pixels().numpy(), batch["pixels"].numpy(), batch["sides"].tolist()
            for number, small, result, clean, (height, width) in zip(numbers, *columns, strict=True):
                rows, across = (-(-side // self.config.ir.scale) for side in (height, width))
                result = result[:height, :width]
                sheet.add(small[:, :rows, :across], {"flowsr": result, "original": clean[:height, :width]})
                yield f"{number:06}.png", png(result)
        yield GRID_FILE, sheet.png()

    def _of_noise(self, model: Flow, indices: range) -> Iterator[File]:
        config, shown = self.config, list[Pixels]()
        side = -(-config.data.image_size // config.ir.scale)
        for numbers in self._batches(indices):
            seeds = [seed_of(config.sample.seed, number) for number in numbers.tolist()]
            classes = numbers % (config.model.num_classes or 1)
            labels = torch.tensor(classes if config.sample.label is None else [config.sample.label] * len(numbers))
            # Turn tiling off, because without a condition each tile would draw an unrelated image.
            whole = dataclasses.replace(config.sample, min_size=side * config.ir.scale)
            blank = torch.zeros(len(seeds), 3, side, side)
            images = Restoration(model, whole, blank, seeds, labels.to(model.device)).pixels().numpy()
            shown += list(images[: GRID_IMAGES - len(shown)])
            yield from ((f"{number:06}.png", png(pixels)) for number, pixels in zip(numbers, images, strict=True))
        yield GRID_FILE, png(grid(shown))

    def _batches(self, indices: range) -> list[Any]:
        size = self.config.sample.batch
        return np.split(np.array(indices), range(size, len(indices), size))

    def import_weights(self, weights: Weights) -> Mapping[str, Tensor]:
        with torch.device("meta"):
            return original_tensors(weights, dict(Flow(self.config).named_parameters()), self.config.sample.ema)

    def export(self, weights: Weights) -> Weights:
        """Also export the sampling and scoring settings, which an import would otherwise take from the main preset."""
        config = self.config
        settings = {f"sample.{key}": value for key, value in vars(config.sample).items() if key not in _NOT_EXPORTED}
        settings |= {"data.image_size": config.data.image_size, "data.val_img_size": config.data.val_img_size}
        settings |= {"ir.calc_LPIPS": config.ir.calc_LPIPS, "distill.teacher": None, "distill.step": None}
        return Weights(weights.content, {**weights.settings, **settings})


def _distances_to_teacher(images: Tensor, teacher: Restoration) -> dict[str, Tensor]:
    """How far the student's images, and the teacher's own single step, are from the teacher's full solution."""
    solved, one_step = (
        dataclasses.replace(teacher, sample=dataclasses.replace(teacher.sample, use_ode_sampler=name)).images()
        for name in ("rk45", "one_step")
    )
    results = {"teacher_distance": images, "teacher_distance_n1": one_step}
    return {name: (each - solved).square().mean((1, 2, 3)).sqrt().mean() for name, each in results.items()}
