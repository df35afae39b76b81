"""`genk8s plan` against real runs, and against figures that can be worked out by hand."""

import collections
import gc
import itertools
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu.made_up import made_up_settings
from genk8s.submission import gist
from genk8s.submission.flags import Flags
from genk8s_trainers.config.schema import CheckpointConfig
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import MAIN_PRESET, family_names, find_family
from genk8s_trainers.monitoring.cards import card_named
from genk8s_trainers.planning.fitting import largest_fitting
from genk8s_trainers.planning.inputs import inputs_of
from genk8s_trainers.planning.like_cuda import like_cuda
from genk8s_trainers.planning.plan import make_plan, most_checkpoints
from genk8s_trainers.planning.result import Hardware
from genk8s_trainers.runs import Run
from tests.runs.test_retention import kept_of
from tests.support.job import Process
from tests.support.programs import ROOT, invoke, program
from tests.support.training import train

TASKS = Path(__file__).with_name("tasks.py")
WIDE = f"{TASKS}:Wide"
WEIGHTS = 4 * 4 * 1024**2
"""Its bytes: four layers in float32."""
FLOPS_PER_SAMPLE = (3 * 4 - 1) * 2 * 128 * 1024**2
"""Three products for each layer, but none for the gradient of the input."""


def plan(*arguments):
    return json.loads(invoke("plan", *arguments, "--json").stdout)


def allocated_at_most(work):
    """The peak that torch's allocator reports to its profiler, of which a plan knows nothing."""
    # The profiler remembers the tensors of an earlier measurement, and would subtract those that are freed during this.
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        result = work()
    events = sorted((e.start_ns(), e.nbytes()) for e in profiler.kineto_results.events() if e.name() == "[memory]")
    # A thread may still have held some, so a block counts as freed only if one of its size was allocated here.
    alive, changes = collections.Counter(), []
    for _, size in events:
        if size > 0 or alive[-size]:
            alive[abs(size)] += 1 if size > 0 else -1
            changes.append(size)
    return result, max(itertools.accumulate(changes))


@pytest.mark.parametrize(
    ("family", "preset", "settings"),
    [
        ("randar", "tiny", "model.dim=192 model.n_head=4 train.global_batch=128 train.micro_batch=64"),
        ("randar", "tiny", "model.dim=256 model.n_layer=2 train.exact=true train.checkpoint_activations=true"),
        ("jump", "tiny", "model.base_dim=256 train.global_batch=1024 train.micro_batch=1024"),
        ("flowsr", "tiny", "train.global_batch=32 train.micro_batch=32"),
        (f"{ROOT}/examples/gan.py:Gan", "demo", "train.global_batch=1024 train.micro_batch=512"),
    ],
    ids=["randar", "exact", "jump", "flowsr", "phases"],
)
def test_the_plan_agrees_with_a_real_run(tmp_path, family, preset, settings):
    settings = [*settings.split(), "train.steps=2", "checkpoint.keep_steps=1"]
    settings += ["preview.every_steps=0", "eval.every_steps=0"]
    planned = plan(family, "--preset", preset, "--gpus", "0", *settings)
    loop, peak = allocated_at_most(lambda: train(tmp_path, *settings, family=family, preset=preset))
    assert planned["memory"]["bytes"] == pytest.approx(peak, rel=0.15)
    assert planned["parameters"] == loop.training.parameter_count
    assert planned["flops_per_step"] == pytest.approx(loop.recorder.flops_per_step)
    assert planned["storage"]["checkpoint_bytes"] == pytest.approx(Run(str(tmp_path)).checkpoints.newest().bytes, 0.05)


@pytest.mark.parametrize("name", family_names())
def test_a_main_preset_is_planned_without_data_or_weights(tmp_path, name):
    (tmp_path / "config.json").write_text('{"model_type": "vit", "num_hidden_layers": 1}')
    smaller = {
        "ebm": ["model.num_res_blocks=1", "model.channel_mult=[1,2]"],
        "mira": [f"encoder.name={tmp_path}", "render.size=64", "model.num_layers=1"],
        "randar": ["model.n_layer=2"],
    }
    family = find_family(name)
    config = family.resolve(MAIN_PRESET, None, smaller.get(name, []))
    planned = make_plan(family, config, Hardware(2, 8, card_named("H100")), finds_fit=False)
    assert planned.notes == []
    assert planned.memory.bytes > planned.memory.parts["activations"] > 2**24
    assert planned.flops_per_step > 6 * planned.parameters * config.train.global_batch


@pytest.mark.parametrize("name", ["ebm", "flowsr", "jump", "randar", "vq"])
def test_made_up_data_have_the_shapes_of_real_ones(tmp_path, name):
    family = find_family(name)
    config = family.resolve(MAIN_PRESET, None, made_up_settings(family, MAIN_PRESET, tmp_path))
    task = family.load_task()
    made_up, real = inputs_of(task, config), task(config, task.derive(config)).load_data()
    assert made_up.is_made_up

    def outline(dataset):
        batch = dataset.batch(np.arange(2), np.random.default_rng(0))
        return {key: (value.shape, value.dtype) for key, value in batch.items()}

    assert outline(made_up.dataset) == outline(real)


def test_a_model_far_larger_than_this_machine_is_counted():
    planned = plan(WIDE, "width=65536", "depth=8", "rows=1", "ema.decay=0.9", "--gpus", "1")
    weights = 8 * 4 * 65536**2
    parts = planned["memory"]["parts"]
    assert [parts[name] for name in ("weights", "optimizer", "average")] == pytest.approx(
        [weights, 2 * weights, weights]
    )
    assert planned["fit"] == {
        "largest_micro_batch": 0,
        "is_whole_share": False,
        "needs_sharding": True,
        "largest_unsharded_micro_batch": 0,
        "remedy": None,
    }


@pytest.mark.parametrize(
    ("settings", "per_device", "per_node"),
    [
        ([], 2 * 7 / 8, 2 * 7 / 8),
        (["train.exact=true"], 2 * 2 * 7 / 8, 2 * 2 * 7 / 8),
        (["train.reduce_dtype=bf16"], 7 / 8, 7 / 8),
        # Two gathers and one scatter among 4, and then a sum of each quarter between 2.
        (["train.shard=true"], 3 * 3 / 4 + 1 / 4, 1),
    ],
)
def test_traffic_time_and_storage(settings, per_device, per_node):
    planned = plan(WIDE, "--nodes", "2", "--gpus", "4", "--card", "80:100", "--mfu", "0.5", *settings)
    sent = planned["traffic"]
    assert [sent["bytes_per_device"], sent["bytes_per_node"]] == pytest.approx(
        [per_device * WEIGHTS, per_node * WEIGHTS], rel=1e-3
    )
    assert planned["flops_per_step"] == 8 * FLOPS_PER_SAMPLE
    assert planned["time"]["gpu_hours"] == pytest.approx(100 * 8 * FLOPS_PER_SAMPLE / (0.5 * 50e12) / 3600)
    assert planned["storage"]["checkpoint_bytes"] == pytest.approx(3 * WEIGHTS, rel=1e-3)
    assert planned["memory"]["parts"]["weights"] == WEIGHTS / (4 if "train.shard=true" in settings else 1)


@pytest.mark.parametrize("setting", ["train.reduce_dtype=bf16", "train.exact=true"])
def test_a_tasks_own_optimiser_is_counted_after_it_has_stepped(setting):
    parts = plan(f"{TASKS}:OwnOptimizer", "--gpus", "2", setting)["memory"]["parts"]
    assert parts["optimizer"] == pytest.approx(3 * WEIGHTS, rel=0.01)


def test_the_largest_micro_batch_fits_and_the_next_does_not():
    common = [
        WIDE,
        "--card",
        "1:100",
        "rows=2048",
        "depth=12",
        "train.global_batch=48",
        "train.exact=true",
        "width=512",
    ]
    largest = plan(*common)["fit"]["largest_micro_batch"]
    at, above = (plan(*common, f"train.micro_batch={m}")["memory"] for m in (largest, largest + 1))
    assert at["bytes"] <= at["usable_bytes"] < above["bytes"]


def test_the_remedy_that_is_named_fits():
    common = [WIDE, "--card", "1:100", "--gpus", "8", "width=2048", "depth=16"]
    text = invoke("plan", *common).stdout
    assert "DOES NOT FIT" in text and "sharding    needed" in text
    assert "it does with train.shard=true train.micro_batch=1\n" in text
    mended = plan(*common, "train.shard=true", "train.micro_batch=1")
    assert mended["memory"]["bytes"] < mended["memory"]["usable_bytes"] and mended["fit"]["needs_sharding"]


@given(st.integers(0, 10**4), st.integers(0, 100), st.integers(0, 3), st.integers(1, 500), st.integers(1, 500))
def test_the_search_finds_the_largest_that_fits(base, slope, curve, first, most):
    tried = []

    def peak_of(size):
        tried.append(size)
        return base + slope * size + curve * size**2

    found, tries = largest_fitting(peak_of, 8000, first, most), len(tried)
    assert found == max((size for size in range(1, most + 1) if peak_of(size) <= 8000), default=0)
    assert tries <= (15 if curve else 6)


@given(st.integers(1, 300), st.integers(1, 4))
def test_a_run_holds_no_more_checkpoints_than_planned(saves, keep_last):
    held = min(saves, len(kept_of(range(1, saves + 1), keep_last)) + 1)
    assert held <= most_checkpoints(CheckpointConfig(keep_last=keep_last), saves, saves) <= 2 * held


def test_shapes_that_follow_from_the_batch_are_exact():
    planned = plan(WIDE, "habit=selects_by_batch")
    assert (planned["flops_per_step"], planned["notes"]) == (8 * FLOPS_PER_SAMPLE / 4, [])


@pytest.mark.parametrize("habit", ["selects_by_output", "checks"])
def test_a_line_that_needs_an_uncomputed_value_is_named(habit):
    planned = plan(WIDE, f"habit={habit}")
    (note,) = planned["notes"]
    assert f"{TASKS}, line " in note and planned["flops_per_step"] == 8 * FLOPS_PER_SAMPLE


def test_a_step_that_cannot_do_without_values_says_what_is_known():
    with pytest.raises(UserError, match=r"(?s)does not compute, at .*tasks.py, line .*4,194,304 trainable .* 48.0 MiB"):
        plan(WIDE, "habit=divides_by_output")


def test_a_made_up_sample_stands_in_for_data_on_the_cluster():
    arguments = f"{TASKS}:FarFromItsData", "data.path=/on/the/cluster", "train.epochs=3"
    planned = plan(*arguments)
    assert (planned["steps"], planned["flops_per_step"]) == (30, 8 * FLOPS_PER_SAMPLE)
    assert "/on/the/cluster" in planned["notes"][0]
    assert plan(*arguments, "--samples", "800")["steps"] == 300


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("randar --card H10", "Did you mean 'H100'"),
        ("randar --card 0:5", "GIB:TFLOPS"),
        ("randar --mfu 40", "such as 0.4"),
        ("randar --mfu nan", "such as 0.4"),
        ("randar --nodes 4:2", "MIN <= MAX"),
        ("randar --gpus 2 --procs 4", "Leave --procs out"),
        ("randar --preset tiny train.global_batch=4 --gpus 8", "without a sample"),
        ("jump --preset nips_bow", "genk8s prepare"),
        ("ebm train.shard=true", "train.shard=false"),
        ("train.py", "needs a Task"),
        (f"{WIDE} rows=-1", "could not be loaded here: .*tasks.py, line"),
        (f"{TASKS}:Unbuildable", "could not be built for a plan.*tasks.py, line"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    with pytest.raises(UserError, match=words):
        plan(*arguments.split())


def test_a_gpus_kernels_are_imitated_only_during_a_plan():
    def kept():
        saved, rows = [], torch.ones(1, 1, 64, 8, requires_grad=True).bfloat16()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t), torch.autocast("cpu"):
            attended = F.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.1)
            normed = F.layer_norm(F.dropout(attended), [8])
        return normed.dtype, any(t.dtype == torch.bool for t in saved), any(t.shape[-2:] == (64, 64) for t in saved)

    with like_cuda():
        assert kept() == (torch.float32, True, False)
    assert kept() == (torch.bfloat16, False, True)


@pytest.mark.parametrize(
    ("device", "card"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA GH200 480GB", "H200"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_device_is_known_by_its_name(device, card):
    assert getattr(card_named(device), "name", None) == card


@pytest.mark.parametrize(("is_watched", "settings"), [(True, []), (False, []), (True, ["data.path=/nowhere"])])
def test_submit_shows_the_gist_only_at_a_terminal_and_never_fails_for_it(monkeypatch, capsys, is_watched, settings):
    flags = Flags("tiny", None, "1", 2, None, None, None, None, None, None, None, None, 120, None)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_watched)
    monkeypatch.setattr(gist, "MOST_SECONDS", 100)
    with gist.counting_gist(flags.to_spec("randar", settings)) as show:
        show()
    printed = capsys.readouterr().out
    assert bool(printed) == is_watched
    assert ("on each GPU" in printed and "GPU-hours on the H100" in printed) == (is_watched and not settings)


@pytest.mark.chaos
def test_three_billion_parameters_are_planned_in_little_memory(tmp_path):
    command = [program("genk8s"), "plan", "randar", "--preset", "randar_3b_llamagen", "--gpus", "8"]
    process = Process(command, tmp_path / "log", os.environ)
    _, status, usage = os.wait4(process.popen.pid, 0)
    assert status == 0 and "3,096,662,400" in process.output
    assert usage.ru_maxrss < 2**20
