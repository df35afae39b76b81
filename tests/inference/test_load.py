"""`genk8s.load`, and the input of a task of one's own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import genk8s
from genk8s_trainers.batch.sample import Sample
from genk8s_trainers.batch.shared_job import StoredModel
from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.distributed.torch_setup import configured_for_now
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.inference.sample_input import check_takes
from genk8s_trainers.interop.weights import read_weights
from tests.inference import own
from tests.support.programs import invoke
from tests.support.training import TOY, train

PLAIN = f"{own.__file__}:Plain"
GUEST = """
import logging, os, pickle, random, signal, sys
import genk8s
assert "torch" not in sys.modules
import numpy, torch

def state():
    flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark
    loggers = [(one.level, one.handlers[:], one.propagate) for one in map(logging.getLogger, ("", "genk8s_trainers"))]
    return (
        random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().tolist(),
        torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), flags, torch.get_default_dtype(),
        torch.is_grad_enabled(), loggers, sys.stdout, dict(vars(sys.stdout)), dict(os.environ),
        [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
    )

torch.set_num_threads(3), torch.set_default_dtype(torch.float64)
before = state()
try:
    genk8s.load(sys.argv[1])
except Exception as error:
    assert "never chooses code" in str(error) and "family=" in str(error)
else:
    sys.exit("It found code that nobody pointed to.")
drawn = genk8s.load(sys.argv[1], family=sys.argv[2]).sample(3)
assert state() == before
sys.stdout.write(drawn["drawn.txt"].decode())
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("plain") / "run", "checkpoint.keep_steps=1", family=PLAIN)
    return folder


def test_it_gives_the_averaged_model_and_the_commands_samples(location, tmp_path):
    train(location, "checkpoint.keep_steps=1", family=PLAIN)
    loaded = genk8s.load(location)
    assert (loaded.step, loaded.config.optim.lr, loaded.model.training) == (2, 0.05, False)
    assert loaded.model.weight.equal(read_weights(location).tensors["weight"])
    invoke("sample", location, "--count", 3, "--out", tmp_path / "out")
    assert loaded.sample(3) == loaded.sample(3) == {"drawn.txt": (tmp_path / "out/drawn.txt").read_bytes()}
    earlier = genk8s.load(location, step=1)
    assert earlier.step == 1 and earlier.sample(3) != loaded.sample(3)


def test_a_class_without_a_file_serves_as_the_family(run):
    class InNotebook(own.Plain):
        def sample(self, model, count):
            yield "count", memoryview(bytes([count]))

    loaded = genk8s.load(run, family=InNotebook)
    assert loaded.sample(2) == {"count": b"\2"} and loaded.model.weight.equal(genk8s.load(run).model.weight)


def test_the_callers_process_stays_as_it_was(run, tmp_path, monkeypatch):
    expected = genk8s.load(run).sample(3)["drawn.txt"]
    monkeypatch.setenv("GENK8S_CACHE", str(tmp_path))
    result = subprocess.run([sys.executable, "-c", GUEST, run, PLAIN], capture_output=True)
    assert (result.stderr, result.stdout) == (b"", expected)


def test_a_gpus_precision_is_the_runs_only_for_a_while():
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    for wanted in (True, False):
        with configured_for_now(TrainConfig(tf32=wanted), torch.device("cuda")):
            assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == wanted
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == before


def test_a_mistake_is_named(run):
    for attempt, words in (
        (lambda: genk8s.load(run / "nothing"), "no run"),
        (lambda: genk8s.load(run, step=7), "step 7"),
        (lambda: genk8s.load(run, step="2"), "whole number"),
        (lambda: genk8s.load(run, family=TOY), "run of 'plain', not of toy"),
        (lambda: genk8s.load(run, family=dict), "neither a Task"),
        (lambda: genk8s.load(run).sample(0), "from 1 to"),
    ):
        with pytest.raises(UserError, match=words):
            attempt()


def test_a_task_with_the_plain_config_takes_an_input(run, tmp_path):
    (source := tmp_path / "in.txt").write_text("given")
    result = json.loads(invoke("sample", run, "--input", source, "--out", tmp_path / "here", "--json").stdout)
    Sample(StoredModel(str(run), None, [f"sample.input={source}"]), str(tmp_path / "job"), 1, str(tmp_path / "pod"))()
    assert result["files"] == ["drawn.txt", "echo.txt"]
    assert (tmp_path / "here/echo.txt").read_text() == (tmp_path / "pod/echo.txt").read_text() == "given"


def test_an_input_that_would_be_ignored_is_refused(tmp_path):
    toy_run = shutil.copytree(Path(__file__).parents[1] / "stored/toy-run-v2", tmp_path / "run")
    with pytest.raises(UserError, match="toy takes no input"):
        invoke("sample", toy_run, "--family", TOY, "--input", "a.png", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    for name in ("jump", "ebm"):
        with pytest.raises(UserError, match=f"{name} takes no input"):
            find_family(name).resolve("tiny", None, ["sample.input=a.png"])
    with pytest.raises(UserError, match="jump takes no input"):
        invoke("submit", "sample", "s3://b/run", "--family", "jump", "--input", "s3://b/a.png", "--dry-run")
    # Whether an ebm run is an upsampler shows only in its stored config.
    for name in ("ebm", "flowsr", "mira", "randar", "vq", PLAIN):
        check_takes(find_family(name), "input")


def test_submit_passes_an_input_to_a_task_of_ones_own():
    code = "--family", PLAIN, "--code", Path(own.__file__).parent, "--image", "i"
    shown = invoke("submit", "sample", "s3://b/run", "--input", "s3://b/in.txt", "--dry-run", *code).stdout
    assert "sample.input=s3://b/in.txt" in shown
