"""Weights are found however a trainer nested, wrapped, sharded or averaged them."""

import collections
import json
import pathlib
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict
from omegaconf import OmegaConf
from torch import nn

from genk8s_trainers.engine.warm_start import copy_weights
from genk8s_trainers.errors import UserError
from genk8s_trainers.interop.weights import Weights, read_weights
from genk8s_trainers.networks.tokenizers.load import digest_of, frozen_tokenizer
from genk8s_trainers.store import open_store
from tests.families.using import command
from tests.support.training import train

TRAINED = {"body.0.weight": torch.ones(2, 2), "body.0.bias": torch.ones(2), "head.weight": torch.ones(1, 2)}
AVERAGED = {name: tensor * 2 for name, tensor in TRAINED.items()}


def under(prefix, tensors=TRAINED):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def network(content, averaged=True):
    weights = Weights(content, source="FILE", expected=list(TRAINED))
    return weights.network(averaged), " ".join(weights.notes)


@pytest.mark.parametrize(
    "content",
    [
        under("_orig_mod.module."),
        {name.replace("body.", "body._orig_mod.module."): tensor for name, tensor in TRAINED.items()},
        {"state_dict": under("net._orig_mod."), "epoch": 3},
        {"module": under("_forward_module.model."), "rng": torch.ones(3), "optimizer": {"moments": AVERAGED}},
        {"state": {"networks": {"G": under("module."), "D": {"head.weight": torch.zeros(1, 2)}}}},
        {"best": AVERAGED, "model": TRAINED},
    ],
)
def test_wrappers_and_prefixes_are_taken_off_at_any_depth(content):
    tensors, notes = network(content)
    same(tensors, TRAINED)
    assert not notes


def test_what_lies_beside_the_network_is_named_and_two_that_fit_are_refused():
    tensors, notes = network({"state_dict": under("model.") | {"loss.scale": torch.ones(1)}})
    same(tensors, TRAINED)
    assert notes == "Took the network at state_dict.model of FILE, and left out loss."
    with pytest.raises(UserError, match="several networks that fit: teacher, student"):
        network(under("teacher.") | under("student."))


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ({"model": TRAINED, "ema": AVERAGED}, "ema"),
        ({"params": TRAINED, "params_ema": under("module.", AVERAGED) | {"n_averaged": torch.tensor(1)}}, "params_ema"),
        (TRAINED | under("ema.", AVERAGED), "ema"),
        ({"model": TRAINED, "ema": under("online_model.") | under("ema_model.", AVERAGED)}, "ema.ema_model"),
        (under("model.") | {f"model_ema.{name.replace('.', '')}": t for name, t in AVERAGED.items()}, "model_ema"),
        ({"model": TRAINED, "ema": {"shadow_params": list(AVERAGED.values())}}, "shadow_params"),
        ({"state_dict": AVERAGED, "current_model_state": TRAINED}, "state_dict"),
    ],
)
def test_averages_are_taken_unless_declined_and_the_choice_is_told(content, place):
    tensors, notes = network(content)
    same(tensors, AVERAGED)
    assert notes.startswith(f"Took the averaged weights ({place}) of FILE.")
    tensors, notes = network(content, averaged=False)
    same(tensors, TRAINED)
    assert notes.startswith("Took the trained weights")


def test_averages_may_be_partial_alone_another_networks_or_unmatched():
    part = {"head.weight": AVERAGED["head.weight"]}
    same(network({"model": TRAINED, "ema": part})[0], TRAINED | part)
    same(network({"ema": AVERAGED}, averaged=False)[0], AVERAGED)
    same(network({"model": TRAINED, "critic_ema": part | under("other.")})[0], TRAINED)
    with pytest.raises(UserError, match=r"sample.ema=false"):
        network({"model": TRAINED, "ema": {"shadow_params": list(part.values())}})


def test_a_models_own_averages_wrappers_and_ties_are_kept():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "ema": nn.ModuleDict({"a": nn.Linear(2, 2)})})
    model["inner"], model["tied"] = nn.ModuleDict({"module": nn.Linear(2, 2)}), model["a"]
    saved = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    kept = {name: tensor for name, tensor in saved.items() if not name.startswith("tied")}
    weights = Weights(under("module.", kept), expected=list(saved))
    with torch.no_grad():
        copy_weights(weights.network(averaged=True), model, weights)
    same(model.state_dict(), saved)


def test_a_mismatch_shows_the_names_found_and_expected():
    weights = Weights({"generator": TRAINED}, expected=["weight0"])
    with pytest.raises(UserError, match=r"missing: weight, bias; 3 extra: body.0.weight, body.0.bias, head.weight"):
        copy_weights(weights.network(averaged=True), nn.Linear(1, 1), weights)
    with pytest.raises(UserError, match=r"lacks the tensor stem.weight. It has body.0.weight, "):
        weights.shape("stem.weight", 2)


@pytest.mark.parametrize("is_safe", [True, False])
def test_shards_are_read_by_folder_index_or_any_of_them(tmp_path, location, is_safe):
    (folder := tmp_path / "shards").mkdir()
    save_torch_state_dict(dict(TRAINED), folder, max_shard_size=16, safe_serialization=is_safe)
    store, names = open_store(location), sorted(path.name for path in folder.iterdir())
    for name in names:
        store.write(name, (folder / name).read_bytes())
    assert len(names) == 3
    for place in (location, *(f"{location}/{name}" for name in names)):
        same(read_weights(place).tensors, TRAINED)
    store.delete([names[1]])
    with pytest.raises(UserError, match=f"2 shards, and .*{names[1]} is missing"):
        read_weights(location)


@pytest.mark.parametrize("index", [{"hidden_size": 8}, {"weight_map": {"a": "../a.safetensors"}}, [1]])
def test_other_json_is_no_index(tmp_path, index):
    (file := tmp_path / "config.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="not an index"):
        read_weights(str(file))


def test_deepspeeds_folder_gives_its_latest_step_unless_it_is_split(tmp_path):
    for tag, name in {"step1": "zero_pp_rank_0_mp_rank_00", "step2": "mp_rank_00"}.items():
        (tmp_path / tag).mkdir()
        torch.save({"module": TRAINED, "sparse_tensor_module_names": set()}, tmp_path / tag / f"{name}_model_states.pt")
    (tmp_path / "latest").write_text("step2")
    same(read_weights(str(tmp_path)).tensors, TRAINED)
    with pytest.raises(UserError, match=r"zero_to_fp32.py"):
        read_weights(str(tmp_path / "step1"))


def test_a_trainers_bookkeeping_is_passed_over_without_its_classes(tmp_path, monkeypatch):
    kind = type("AttributeDict", (dict,), {"__module__": "lightning_fabric"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lightning_fabric", types.SimpleNamespace(AttributeDict=kind))
        flags = kind(config=OmegaConf.create({"sizes": [1, 2.5], "name": "a"}), folder=pathlib.Path("data"))
        extras = {
            "hyper_parameters": flags,
            "rng": np.random.get_state(),
            "loops": collections.defaultdict(list, a=[1]),
        }
        torch.save({"state_dict": TRAINED, **extras}, file := tmp_path / "last.ckpt")
    weights = read_weights(str(file))
    same(weights.tensors, TRAINED)
    assert not isinstance(weights.content["hyper_parameters"]["folder"], pathlib.Path)


def test_fine_tuning_begins_from_the_averages_in_a_lightning_checkpoint(tmp_path):
    trained = train(tmp_path / "source", "train.steps=1").training.model.state_dict()
    averages = {"layers.0.bias": trained["layers.0.bias"] + 1}
    torch.save({"state_dict": under("net.", trained) | under("net_ema.", averages)}, file := tmp_path / "last.ckpt")
    model = train(tmp_path / "tuned", "train.steps=1", "optim.lr=0", f"init.path={file}").training.model
    same(model.state_dict(), trained | averages)


@pytest.mark.parametrize(
    ("family", "takes_averages", "settings"),
    [
        ("vq", True, []),
        ("randar", False, ["model.n_head=2", "model.block_size=16", "tokenizer.path=SOURCE"]),
        ("ebm", True, ["model.form=energy_dae", "diffusion.noise_schedule=linear", "diffusion.steps=100"]),
        ("flowsr", True, ["ir.sigma_pertubation=0.2", "ir.degradation=sr_interp", "fm_model.distilled=false"]),
        ("jump", True, []),
    ],
)
def test_each_family_imports_what_its_original_evaluates(tmp_path, family, takes_averages, settings):
    def exported(run):
        command("export", run, "--out", file := f"{run}.safetensors")
        return safetensors.torch.load_file(file)

    train(source := tmp_path / "source", "train.steps=1", family=family, preset="tiny")
    trained = exported(source)
    averages = {name: tensor + 1 for name, tensor in trained.items() if name.endswith("weight")}
    torch.save({"state_dict": under("net._orig_mod.", trained), "ema": averages}, file := tmp_path / "last.ckpt")
    words = [word.replace("SOURCE", str(source)) for word in settings]
    report = command("import", family, "--weights", file, "--preset", "tiny", "--out", tmp_path / "run", *words)
    same(exported(tmp_path / "run"), trained | averages if takes_averages else trained)
    assert report["notes"][-1].startswith(f"Took the {'averaged' if takes_averages else 'trained'} weights")
    if family == "vq":
        assert digest_of(frozen_tokenizer(read_weights(str(file)))) == digest_of(frozen_tokenizer(Weights(trained)))
