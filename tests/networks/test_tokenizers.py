import argparse
import dataclasses

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.data.images.crops import center_crop, mirrored_pair, random_crop, ten_crop
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.vq import FAMILY
from genk8s_trainers.families.vq.config import ModelConfig
from genk8s_trainers.families.vq.model import Autoencoder
from genk8s_trainers.interop.weights import Weights, read_weights
from genk8s_trainers.networks.tokenizers.llamagen import llamagen_sizes
from genk8s_trainers.networks.tokenizers.load import digest_of, frozen_tokenizer
from tests.families.tokenizers import save_tokenizer
from tests.support.vectors import Vector, shapes_file, shapes_of


def load(path):
    return frozen_tokenizer(read_weights(str(path)))


def test_the_crops_match_the_original():
    vector = Vector("randar", "crops")
    image = Image.fromarray(vector.arrays["pixels"])
    vector.check("centre", center_crop(image, 10))
    vector.check("enlarged", center_crop(image, 13))
    vector.check("ten_crop", ten_crop(image, 10, 1.3))
    vector.check("centre", mirrored_pair(image, 10)[1, :, ::-1])


@given(width=st.integers(1, 90), height=st.integers(1, 90), size=st.integers(1, 40), seed=st.integers(0, 99))
def test_no_crop_reaches_outside_the_image(width, height, size, seed):
    image, rng = Image.new("RGB", (width, height), "white"), np.random.default_rng(seed)
    crops = [center_crop(image, size), random_crop(image, size, 1.25, rng), *ten_crop(image, size, 1.1)]
    np.testing.assert_array_equal(crops, np.full((12, size, size, 3), 255))


@pytest.mark.parametrize("name", ["vq_small", "vq_unnormalised"])
def test_a_training_pass_matches_the_original(name):
    vector = Vector("randar", name)
    config = ModelConfig(**{key: vector.config[key] for key in settings_of(ModelConfig)})
    model = Autoencoder(config)
    model.load_state_dict(vector.weights())
    seen = vector.watch(model)
    model.decoder.register_forward_hook(lambda _module, _inputs, output: vector.check("reconstruction", output))
    terms = {"entropy_loss": torch.zeros(())} | model(vector["pixels"])
    terms["loss"].backward()
    vector.check_activations(seen)
    vector.check_gradients(model)
    for term in ("reconstruction_loss", "codebook_loss", "commit_loss", "entropy_loss", "loss"):
        vector.check(term, terms[term])
    # The original also counts the zeros that its buffer begins with.
    vector.check("usage", terms["batch_usage"] + (0 not in vector["codes"]) / config.codebook_size)
    vector.check("codes", model.encode(vector["pixels"]).flatten(1))
    assert llamagen_sizes(Weights(vector.weights())).items() <= dataclasses.asdict(config).items()


@pytest.mark.parametrize("name", ["vq_small", "vq16", "maskgit_small"])
def test_a_tokenizer_built_from_its_weights_alone_matches_the_original(name):
    vector = Vector("randar", name)
    tokenizer = frozen_tokenizer(Weights(vector.weights()))
    seen = vector.watch(tokenizer)
    if name == "maskgit_small":
        # The original pools after a level's module, and ours within it.
        tokenizer.encoder.down[1].pool.register_forward_hook(
            lambda _m, _i, out: seen.update({"act.encoder.down.1": out})
        )
    else:
        tokenizer.decoder.register_forward_hook(lambda _module, _inputs, output: vector.check("reconstruction", output))
    codes = tokenizer.encode(vector["pixels"])
    vector.check("codes", codes.flatten(1))
    vector.check("image", tokenizer.decode(codes))
    vector.check_activations(seen)
    if name == "vq_small":
        vector.check("image_resized", tokenizer.decode(codes, 24))


def test_the_full_sizes_have_the_originals_tensors():
    with torch.device("meta"):
        vq16, vq8 = (Autoencoder(FAMILY.resolve(preset).model) for preset in ("vq16", "vq8"))
        shapes = shapes_file("randar", "maskgit")
        maskgit = frozen_tokenizer(Weights({name: torch.empty(shape) for name, shape in shapes.items()}))
    assert shapes_of(vq16.state_dict()) == Vector("randar", "vq16").shapes
    counts = [sum(parameter.numel() for parameter in model.parameters()) for model in (vq16, vq8, maskgit)]
    assert counts == [71_883_403, 70_109_835, 54_515_587]


def test_weights_load_however_they_were_saved(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "published.pt")
    tensors = tokenizer.state_dict()
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in tensors.items()}
    torch.save({"model": wrapped, "steps": 5, "args": argparse.Namespace(lr=1)}, tmp_path / "training.PT")
    torch.save(tensors, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(tensors, tmp_path / "misnamed.pt")
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert {digest_of(load(path)) for path in [tmp_path, *tmp_path.iterdir()]} == {digest_of(tokenizer)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("decoder.conv_out.bias"), "1 missing: decoder.conv_out.bias"),
        (lambda tensors: tensors.pop("quant_conv.weight"), "lacks the tensor quant_conv.weight"),
        (lambda tensors: tensors.update(surplus=torch.ones(1)), "1 extra: surplus"),
        (lambda tensors: tensors.update({"encoder.conv_in.weight": torch.ones(5, 3, 3, 3)}), "no tokenizer has"),
        (lambda tensors: tensors.clear(), "not a LlamaGen or MaskGIT"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(change, message, tmp_path):
    tensors = save_tokenizer(tmp_path / "a.pt").state_dict()
    change(tensors)
    with pytest.raises(UserError, match=message):
        frozen_tokenizer(Weights(tensors))


def test_a_pickle_that_would_run_code_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    torch.save({"model": Trap()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="could run code"):
        load(tmp_path / "a.pt")
    assert not (tmp_path / "sprung").exists()


def test_damaged_files_are_refused(tmp_path):
    tensors = save_tokenizer(tmp_path / "a.pt").state_dict()
    whole = [(tmp_path / "a.pt").read_bytes(), safetensors.torch.save(tensors)]
    for content in [b"", b"<html>Not found</html>", b"version https://git-lfs", *(each[:-999] for each in whole)]:
        (tmp_path / "b.pt").write_bytes(content)
        with pytest.raises(UserError, match="download it again"):
            load(tmp_path / "b.pt")


def test_tied_weights_are_exported_under_each_name(tmp_path):
    table = torch.arange(12.0).reshape(4, 3)
    tied = {"embedding": table, "head": table, "row": table[1], "turned": table.T}
    (tmp_path / "tied.safetensors").write_bytes(Weights(tied, derived=tied).as_safetensors())
    found = read_weights(str(tmp_path / "tied.safetensors"))
    torch.testing.assert_close(found.tensors, tied, rtol=0, atol=0)
    torch.testing.assert_close(found.derived, tied, rtol=0, atol=0)
