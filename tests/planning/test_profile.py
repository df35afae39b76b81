"""`genk8s profile` on runs that are really training."""

import gzip
import io
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from genk8s.profiling import asking
from genk8s.profiling.trace import Slice, slices_of, summary_of
from genk8s.terminal.profile_summary import describe_profile
from genk8s_trainers.engine import profiling
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.runs import Run, profiles
from genk8s_trainers.runs.deletion import plan_deletion
from genk8s_trainers.runs.profiles import DONE, Profile, Profiles, Request, trace_key
from tests.support.programs import ROOT, invoke, wait_for
from tests.support.toy import SWITCHES_VARIABLE
from tests.support.training import copy_toy, train, undisturbed_weights, weights_of

RECIPE = ("train.steps=150", "train.micro_batch=16")
SECRET = "c0rrect-h0rse-battery"


@pytest.fixture(autouse=True)
def _prompt(monkeypatch):
    monkeypatch.setattr(profiles, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(asking, "PAUSE_SECONDS", 0.05)


@pytest.fixture
def while_training(tmp_path, monkeypatch):
    """Trains slowly while a thread acts, and then to the end. Returns what that thread returns."""
    monkeypatch.setenv(SWITCHES_VARIABLE, str(tmp_path))

    def run(out, act, *overrides):
        def once_live():
            try:
                wait_for(lambda: Run(str(out)).attempt_numbers(), "the first attempt")
                return act()
            finally:
                (tmp_path / "slow").unlink()

        (tmp_path / "slow").touch()
        with ThreadPoolExecutor(1) as pool:
            acting = pool.submit(once_live)
            train(out, *RECIPE, *overrides)
            return acting.result()

    return run


def ask(out, steps=2, rank=0):
    return asking.ask_for_profile(Run(str(out)), steps, rank, 60)


def test_a_profile_holds_the_steps_and_no_secret_and_leaves_the_weights(bucket, while_training, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_API_KEY", SECRET)
    monkeypatch.chdir(tmp_path)

    def with_a_careless_label(*_):
        with torch.profiler.record_function(f"fetch {SECRET}"):
            pass

    with torch.nn.modules.module.register_module_forward_hook(with_a_careless_label):
        printed = while_training(
            out := f"{bucket}/run", lambda: invoke("profile", out, "--steps", "2", "--json").stdout
        )
    assert weights_of(out) == undisturbed_weights(*RECIPE)

    summary = json.loads(printed)
    content = (tmp_path / summary["file"]).read_bytes()
    assert content == Run(out).store.read(summary["trace"].removeprefix(f"{out}/"))
    names = [event["name"] for event in json.loads(gzip.decompress(content))["traceEvents"]]
    first = summary["first_step"]
    assert [name for name in names if name.startswith("step ")] == [f"step {first}", f"step {first + 1}"]
    assert "fetch ***" in names and SECRET.encode() not in gzip.decompress(content)
    assert summary["phase_seconds"]["compute"] >= 0.1 > 0 < summary["compute_seconds"]["backward"]
    assert summary["operators"] and plan_deletion(Run(out)).others == []


def test_ordinary_steps_cost_no_profiler_and_one_read_a_poll(bucket, proxy, monkeypatch, while_training):
    monkeypatch.setattr(profiling, "_Recording", None)
    monkeypatch.setattr(profiling.Profiler, "after_step", None)
    requests, begun = [], time.monotonic()
    proxy.rule = lambda exchange: requests.append(exchange.method) if "profiles" in exchange.path else None
    while_training(f"{bucket}/run", lambda: wait_for(lambda: len(requests) >= 3, "three polls"), "train.steps=100")
    assert set(requests) == {"GET"} and len(requests) <= (time.monotonic() - begun) / profiles.POLL_SECONDS


def test_a_profile_that_fails_says_why_and_training_goes_on(tmp_path, while_training, monkeypatch):
    def fail(*_):
        raise OSError("no room")

    def act():
        with pytest.raises(Genk8sError, match="The run has 1 rank,"):
            ask(tmp_path / "run", rank=1)
        for owner, name in [(profiling.profile, "__enter__"), (profiling.profile, "export_chrome_trace")]:
            with monkeypatch.context() as patch, pytest.raises(Genk8sError, match="training goes on: OSError: no room"):
                patch.setattr(owner, name, fail)
                ask(tmp_path / "run")
        with monkeypatch.context() as patch, pytest.raises(Genk8sError, match="could not be stored"):
            patch.setattr(profiling, "masked_and_compressed", fail)
            ask(tmp_path / "run")
        return ask(tmp_path / "run", steps=50)[1]

    last = while_training(tmp_path / "run", act, "preview.every_steps=4")
    assert (last.first_step + last.steps - 1) % 4 == 0 and last.steps < 4, "it ends before a preview"
    assert weights_of(tmp_path / "run") == undisturbed_weights(*RECIPE)


def test_a_run_with_a_preview_after_every_step_is_profiled_too(tmp_path, while_training):
    out = tmp_path / "run"
    assert while_training(out, lambda: ask(out)[1], "preview.every_steps=1", "train.steps=100").steps == 1


def test_a_run_that_breaks_while_it_records_says_so(tmp_path, while_training):
    def act():
        (store := Profiles(Run(str(tmp_path / "run")).store)).ask(request)
        wait_for(lambda: torch.autograd.profiler._is_profiler_enabled, "the recording")
        (tmp_path / "raise-0").touch()
        wait_for(lambda: "Ask again" in (store.read(request.id).error or ""), "the answer")
        answered.append(True)

    request, answered = Request(100, 0, time.time() + 60), []
    with pytest.raises(ZeroDivisionError):
        while_training(tmp_path / "run", act)
    train(tmp_path / "run", *RECIPE)
    assert answered and not torch.autograd._profiler_enabled()


def test_a_run_that_is_not_live_a_script_and_a_silent_one_are_told_apart(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="There is no run"):
        invoke("profile", tmp_path)
    with pytest.raises(UserError, match=r"torch\.profiler in the script"):
        invoke("profile", ROOT / "tests/stored/script-run-v1")
    run = Run(str(shutil.copytree(ROOT / "tests/stored/toy-run-v2", tmp_path / "run")))
    with pytest.raises(UserError, match="Nothing is training"):
        invoke("profile", run.url)

    with run.leases.held("a job"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(Genk8sError, match="Nobody took the request"):
            asking.ask_for_profile(run, 1, 0, 0.1)
        assert run.store.sizes("profiles/") == {}

        monkeypatch.setattr(asking, "LAST_WORD_SECONDS", 0.1)
        first = pool.submit(ask, run.url)
        request = wait_for(Profiles(run.store).waiting, "the request")
        with pytest.raises(Genk8sError, match="Another request"):
            ask(run.url)
        Profiles(run.store).answer(request.id, Profile(profiles.RECORDING))
        with pytest.raises(Genk8sError, match="ended before it stored a trace"):
            first.result()


@pytest.mark.parametrize(
    "change", [{"id": "../../run"}, {"id": 5}, {"steps": 10**9}, {"steps": "3"}, {"expires": 0}, {"format_version": 2}]
)
def test_a_stale_or_malformed_request_is_ignored_and_replaced(tmp_path, change):
    store, good = Run(str(tmp_path)).store, Request(3, 0, time.time())
    store.write_json("profiles/request.json", vars(good) | change)
    assert Profiles(store).waiting() is None
    assert Profiles(store).ask(good) and Profiles(store).waiting() == good


SLOW_FAMILY = """
import dataclasses

from toy_family import FAMILY as TOY

FAMILY = dataclasses.replace(TOY, task="slow_task:Toy")
"""
SLOW_TASK = """
import ctypes

from toy import Toy

from genk8s_trainers.engine import profiling

export = profiling.profile.export_chrome_trace
# It holds Python's lock, as a long export does, so that even the heartbeat stops.
profiling.profile.export_chrome_trace = lambda *given: (ctypes.PyDLL(None).sleep(8), export(*given))
profiling.profiles.POLL_SECONDS = 0.2
"""


def test_a_slow_profiler_on_one_rank_is_neither_a_hang_nor_a_slow_rank(tmp_path, new_job):
    copy_toy(tmp_path)
    (tmp_path / "slow_family.py").write_text(SLOW_FAMILY)
    (tmp_path / "slow_task.py").write_text(SLOW_TASK)
    settings = "recovery.hang_seconds=2", "metrics.port=0"
    recipe = "train.exact=true", "train.steps=120"
    job = new_job(tmp_path / "run", *settings, recipe=recipe, family=f"{tmp_path}/slow_family.py:FAMILY")
    node = job.add_node(procs=2)
    job.wait_until_training(2)
    ratios = []
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(invoke, "profile", job.out, "--rank", "1")
        wait_for(
            lambda: ratios.append(node.metrics().get("genk8s_slowest_rank_ratio")) or asked.done(), "it", pause=0.2
        )
    assert "of rank 1 of 2, on cpu" in asked.result().stdout and "waiting for other ranks" in asked.result().stdout
    # The export takes 40 times as long as a step.
    assert max(samples[0].value for samples in ratios if samples) < 20
    assert len(job.finish()["attempts"]) == 1


def test_the_summary_takes_each_operators_own_time_and_a_gpus_kernels():
    profile = Profile(DONE, None, 0, 1, "cuda", 5, 2, {"data": 2, "compute": 18, "communication": 0, "checkpoint": 0})
    host = [("linear", 0, 10), ("addmm", 1, 6), ("copy", 2, 1), ("addmm", 10, 3)]
    slices = [Slice(name, "cpu_op", (1, 1), start, length) for name, start, length in host]
    listed = [tuple(each.values()) for each in summary_of(profile, slices)["operators"]]
    assert listed == [("addmm", 4, 1), ("linear", 2, 0.5), ("copy", 0.5, 0.5)]

    slices += [Slice("gemm", "kernel", (0, 7), 11, 4), Slice("nccl", "kernel", (0, 8), 13, 3)]
    text = describe_profile(summary_of(profile, slices) | {"file": None, "trace": "t"})
    assert "busy for 25%" in text and "20%  gemm (0.5x)" in text and "addmm" not in text


def test_masking_keeps_a_trace_valid_json():
    events = [{"name": name} for name in ('a "quoted" \\ name', "https://me:hunter2hunter2@host/", "é")]
    content = gzip.decompress(profiling.masked_and_compressed(io.StringIO(json.dumps(events, indent=1))))
    assert json.loads(content) == [events[0], {"name": "https://me:***@host/"}, events[2]]


def test_a_stored_profile_of_version_1_opens():
    store = Run(str(ROOT / "tests/stored/profile-v1")).store
    (name,) = store.children("profiles/")
    summary = summary_of(Profiles(store).read(name), slices_of(store.read(trace_key(name))))
    assert summary["steps"] == 1 and "aten::addmm" in [each["name"] for each in summary["operators"]]
