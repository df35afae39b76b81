"""Inputs with the shapes of a preset's own, because its data set and pretrained weights cannot be fetched."""

import numpy as np
from PIL import Image

from tests.support.lpips import write_lpips_files

_IMAGES = 12
_CIFAR_SIDE = 32


def made_up_settings(family, preset, folder):
    """Write the inputs into `folder`, and return the settings for timing the preset on them."""
    config = family.resolve(preset, None, [])
    # Nothing is scored or previewed, and the one batch that is timed needs no loader processes.
    common = ["train.steps=1000", "eval.every_steps=0", "preview.every_steps=0", "data.workers=0"]
    # A paper's global batch is meant for many GPUs, and on one its steps would use up the time.
    common.append(f"train.global_batch={config.train.micro_batch or config.train.global_batch}")
    if config.data.builtin:
        return common
    folder.mkdir(parents=True, exist_ok=True)
    return [*common, "data.held_out=0", *_WRITERS[family.name](config, folder)]


def _images(folder, side, classes=("a", "b")):
    rng = np.random.default_rng(0)
    for number in range(_IMAGES):
        (place := folder / "images" / classes[number % len(classes)]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(place / f"{number}.png")
    return [f"data.path={folder / 'images'}"]


def _codes(config, folder):
    model, rng = config.model, np.random.default_rng(0)
    for label in np.linspace(0, model.num_classes - 1, _IMAGES, dtype=int):
        (place := folder / "codes" / str(label)).mkdir(parents=True)
        np.save(place / "0.npy", rng.integers(model.vocab_size, size=(1, model.block_size)))
    return [f"data.path={folder / 'codes'}"]


def _objects(config, folder):
    import transformers

    transformers.logging.disable_progress_bar()
    # The default sizes are those of ViT-B/16.
    transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False).save_pretrained(folder / "vit")
    write_lpips_files(folder / "lpips", config.loss.lpips_net)
    balls = ["data.builtin=balls", "data.builtin_count=2", f"data.views_per_object={config.data.views}"]
    return [*balls, f"encoder.name={folder / 'vit'}", f"lpips.folder={folder / 'lpips'}"]


def _crops(config, folder):
    write_lpips_files(folder / "lpips", config.loss.lpips_net)
    return [*_images(folder, config.data.image_size), f"lpips.folder={folder / 'lpips'}"]


_WRITERS = {
    "ebm": lambda config, folder: _images(folder, config.data.image_size, config.data.class_names),
    "flowsr": lambda config, folder: [*_images(folder, config.data.image_size), "ir.calc_LPIPS=false"],
    "jump": lambda config, folder: _images(folder, _CIFAR_SIDE),
    "mira": _objects,
    "randar": _codes,
    "vq": _crops,
}
