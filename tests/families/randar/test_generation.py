import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.families.randar import decoding
from genk8s_trainers.families.randar.config import RandarSampleConfig
from genk8s_trainers.families.randar.decoding import decode, probabilities, step_sizes
from genk8s_trainers.families.randar.generation import complete, extrapolate, generate
from tests.families.randar.models import model_of, random_model, sampling_of
from tests.support.vectors import Vector

LABELS = torch.tensor([0, 2])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def guided(monkeypatch):
    """Each step's logits after guidance."""
    steps = []

    def record(logits, settings):
        steps.append(logits)
        return probabilities(logits, settings)

    monkeypatch.setattr(decoding, "probabilities", record)
    return steps


def test_step_sizes_match_the_original():
    vector = Vector("randar", "schedules")
    for name in vector.names("step_sizes."):
        vector.check(f"step_sizes.{name}", step_sizes(*map(int, name.split("."))))


@given(slots=st.integers(1, 600), steps=st.integers(1, 700) | st.just(-1), share=st.floats(0, 0.99))
def test_the_steps_decode_every_slot_once(slots, steps, share):
    done = int(slots * share)
    sizes = step_sizes(slots, steps, done)
    assert sum(sizes) == slots - done
    assert min(sizes) == sizes[0] == 1


def test_filters_match_the_original():
    vector = Vector("randar", "filter")
    settings = [RandarSampleConfig(**setting) for setting in vector.config["settings"]]
    vector.check("probs", torch.stack([probabilities(vector["logits"], setting) for setting in settings]))


@pytest.mark.parametrize("name", ["generate_parallel", "generate_sequential"])
def test_generation_matches_the_original(name, guided):
    vector = Vector("randar", name)
    settings = sampling_of(vector)
    codes = generate(model_of(vector), settings, vector["labels"], vector["order"], vector["uniform"]).flatten(1)
    vector.check("step_sizes", [logits.shape[1] for logits in guided])
    vector.check("guided_logits", torch.cat(guided, dim=1))
    vector.check("probs", probabilities(torch.cat(guided, dim=1), settings))
    vector.check("drawn", codes.gather(1, vector["order"]))
    vector.check("codes", codes)


def test_extrapolation_matches_the_original_and_decodes_its_last_step_too(guided):
    vector = Vector("randar", "extrapolate")
    given = (vector[key] for key in ("labels", "order", "uniform", "blanked_slots"))
    codes = extrapolate(model_of(vector), sampling_of(vector), *given).flatten(1)
    logits = torch.cat(guided, dim=1)
    vector.check("guided_logits", logits[:, :33])
    vector.check("drawn", codes.gather(1, vector["order"])[:, :33])
    assert logits.shape[1] == 36


def test_extrapolation_puts_an_ordinary_image_on_the_even_cells():
    model = random_model(position_order="raster")
    coarse = []
    model.tok_embeddings.register_forward_hook(lambda _module, inputs, _output: coarse.append(inputs[0]))
    codes = extrapolate(model, RandarSampleConfig(steps=8), LABELS)
    known = next(given for given in coarse if given.shape[1] == 16)
    assert codes.shape == (2, 8, 8)
    assert torch.equal(codes[:, ::2, ::2].flatten(1).sort().values, known.sort().values)


@pytest.mark.parametrize("known", [0, 5])
@pytest.mark.parametrize("kv_heads", [None, 2, 1])
def test_each_step_equals_a_pass_without_the_cache(kv_heads, known, guided):
    model = random_model(n_kv_head=kv_heads)
    rotation = model.rotations[model.draw_order(2)]
    settings = RandarSampleConfig(steps=4, cfg_scales=[4, 1])
    codes = decode(model, settings, LABELS, rotation, torch.randint(20, (2, known)))
    done = known
    for logits, size in zip(guided, step_sizes(16 - known, 4), strict=True):
        contents = model.tok_embeddings(codes[:, :done])
        passes = (model.embed(labels, rotation[:, : done + size], contents) for labels in (LABELS, LABELS * 0 + 3))
        with_class, null = (model.output(model.norm(model.transform(*given)))[:, -size:] for given in passes)
        scale = 4 - 3 * (done - known) / (16 - known)
        torch.testing.assert_close(logits, null + scale * (with_class - null), atol=1e-3, rtol=1e-4)
        done += size


def test_generation_leaves_nothing_in_the_model():
    model = random_model()
    before = set(model.state_dict()), model(torch.ones(2, 16, dtype=torch.long), LABELS, torch.arange(16).repeat(2, 1))
    generate(model, RandarSampleConfig(), LABELS)
    after = set(model.state_dict()), model(torch.ones(2, 16, dtype=torch.long), LABELS, torch.arange(16).repeat(2, 1))
    assert after == before


def test_a_model_without_a_null_class_generates_unguided():
    model, results = random_model(class_dropout_prob=0), []
    for scales in ([1], [1, 4]):
        torch.manual_seed(1)
        results.append(generate(model, RandarSampleConfig(cfg_scales=scales), LABELS))
    assert torch.equal(*results)


def test_generation_works_under_autocast():
    with torch.autocast("cpu"):
        codes = extrapolate(random_model(), RandarSampleConfig(steps=4), LABELS)
    assert codes.unique().numel() > 1


@given(rows=st.integers(4, 7), columns=st.integers(4, 9), share=st.floats(0, 1))
def test_completion_keeps_the_known_cells_and_draws_all_others(rows, columns, share):
    model = random_model(n_layer=1)
    known = torch.rand(rows, columns) < share
    canvas = torch.randint(20, (rows, columns)).masked_fill(~known, -1)
    codes = complete(model, RandarSampleConfig(steps=2), LABELS, canvas, known)
    assert (codes[:, known] == canvas[known]).all()
    assert (codes >= 0).all()
