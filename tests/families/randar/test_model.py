import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from genk8s_trainers.families.randar import FAMILY, loss
from genk8s_trainers.families.randar.model import Transformer
from genk8s_trainers.families.randar.rotary import rotate, rotation_table
from tests.families.randar.models import model_of, random_model
from tests.support.vectors import Vector, shapes_file, shapes_of


def full_size(preset):
    with torch.device("meta"):
        return Transformer(FAMILY.resolve(preset).model)


def some_batch(count=6):
    return {"codes": torch.randint(20, (count, 16)), "labels": torch.randint(3, (count,))}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["net_base", "net_switches"])
def test_a_training_pass_matches_the_original(name, checkpointing, monkeypatch):
    vector = Vector("randar", name)
    model = model_of(vector, grad_checkpointing=checkpointing).train()
    order = vector["order"] if model.config.position_order == "random" else None
    monkeypatch.setattr(torch, "rand", lambda *_, **__: vector["label_drop_uniform"])
    result = model(vector["codes"], vector["labels"], order)
    result.backward()
    vector.check("loss", result)
    vector.check_gradients(model)


@pytest.mark.parametrize("name", ["net_base", "net_switches"])
def test_the_activations_match_the_original(name):
    vector = Vector("randar", name)
    model, labels, order = model_of(vector), vector["labels"], vector["order"]
    if model.null_class is not None:
        labels = labels.masked_fill(vector["label_drop_uniform"] < 0.1, model.null_class)
    slot_codes = vector["codes"].gather(1, order)
    vector.check("logits", model.output(model.predict(slot_codes, labels, order)))

    seen = vector.watch(model)
    tokens, rotation = model.embed(labels, model.rotations[order], model.tok_embeddings(slot_codes))
    model.norm(model.transform(tokens, rotation))
    vector.check("sequence", tokens)
    vector.check_activations(seen)


def test_the_rotations_match_the_original():
    vector = Vector("randar", "rope")
    vector.check("table", rotation_table(16, 64, 10000)[vector["positions"]])
    vector.check("extrapolated_table", rotation_table(32, 64, 10000, 16, 2)[vector["extrapolated_positions"]])
    model = random_model(dim=64, n_head=1)
    _, rotation = model.embed(torch.tensor([0]), model.rotations[None, :1], torch.zeros(1, 0, 64))
    vector.check("class_row", rotation[0, 0])


def test_the_compilers_form_of_rotation_is_the_same(monkeypatch):
    heads, rotation = torch.randn(2, 9, 3, 8), rotation_table(3, 8, 100).expand(2, -1, -1, -1)
    eager = rotate(heads, rotation)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(rotate(heads, rotation), eager)


def test_the_main_preset_has_the_originals_tensors():
    assert shapes_of(full_size(FAMILY.main_preset).state_dict()) == shapes_file("randar", FAMILY.main_preset)


@pytest.mark.parametrize(
    ("preset", "parameters", "tensors"),
    [("randar_l_0.3b_maskgit", 311_454_720, 173), ("randar_xl_0.7b_llamagen", 774_700_800, 257)],
)
def test_the_other_presets_have_the_originals_size(preset, parameters, tensors):
    sizes = [parameter.numel() for parameter in full_size(preset).parameters()]
    assert (sum(sizes), len(sizes)) == (parameters, tensors)


def test_our_largest_preset_has_three_billion_parameters_and_is_sharded():
    assert sum(parameter.numel() for parameter in full_size("randar_3b_llamagen").parameters()) == 3_096_662_400
    assert FAMILY.resolve("randar_3b_llamagen").train.shard


def test_randar_l_takes_at_most_1020_gflop_a_sample_and_never_waits_for_the_device():
    # Meta tensors have no values, so reading one on the host would raise.
    model, zeros = full_size(FAMILY.main_preset), torch.zeros(1, 256, dtype=torch.long, device="meta")
    with FlopCounterMode(display=False) as counter:
        model(zeros, zeros[:, 0]).backward()
    # As in the original's figure of 1,369, the half of attention that the causal mask skips does not count.
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    assert 1000e9 < counter.get_total_flops() - attention / 2 <= 1020e9


def test_the_first_loss_is_the_log_of_the_vocabulary():
    model = Transformer(dataclasses.replace(random_model().config))
    assert model(**some_batch()).item() == pytest.approx(math.log(20))


@pytest.mark.parametrize(
    "key", ["token_dropout_p", "attn_dropout_p", "resid_dropout_p", "ffn_dropout_p", "drop_path_rate"]
)
def test_each_dropout_acts_in_training_only(key):
    off = dict.fromkeys(["token_dropout_p", "resid_dropout_p", "ffn_dropout_p", "class_dropout_prob"], 0)
    plain, dropping = (random_model(position_order="raster", **off | changes) for changes in ({}, {key: 0.5}))
    batch = some_batch()
    assert dropping(**batch) == plain(**batch) == plain.train()(**batch)
    assert dropping.train()(**batch) != plain(**batch)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_the_loss_is_the_plain_cross_entropy_without_all_the_logits(autocast, tolerance, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 700)
    torch.manual_seed(0)
    inputs = torch.randn(5, 10, 4, requires_grad=True), torch.randn(100, 4, requires_grad=True)
    targets = torch.randint(100, (5, 10))
    plain = F.cross_entropy(F.linear(*inputs).flatten(0, 1), targets.flatten())
    with LargestTensor() as largest:
        with torch.autocast("cpu", enabled=autocast):
            chunked = loss.linear_cross_entropy(*inputs, targets)
        gradients = torch.autograd.grad(3 * chunked, inputs)
    assert largest.size == 700
    expected = (plain, *torch.autograd.grad(3 * plain, inputs))
    torch.testing.assert_close((chunked, *gradients), expected, atol=tolerance, rtol=tolerance)
