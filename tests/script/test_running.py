"""Real scripts under real launchers."""

import json
import os
import re
import shutil
import signal
import sys
import textwrap

import psutil
import pytest
import torch

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.support.job import Process, causes
from tests.support.programs import ROOT, genk8s, invoke, wait_for
from tests.support.proxy import refusal

QUICK = ("output.settle_seconds=0.3", "metrics.port=null")
PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
out = Path(os.environ["GENK8S_OUTPUT"])
rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(body):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(body))
        return str(tmp_path / "train.py")

    return write


@pytest.fixture
def start(tmp_path):
    """Starts `genk8s run` in the background."""
    started = []

    def run(*arguments):
        command = [sys.executable, "-m", "genk8s", "run", *map(str, arguments)]
        started.append(Process(command, tmp_path / f"{len(started)}.log", os.environ))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        print(process.output)


def run_to_end(*arguments, procs=1):
    return genk8s("run", "train.py", "--procs", procs, *QUICK, *arguments, check=False, timeout=120)


def stored(out="runs/train"):
    return sorted(version.files) if (version := Run(str(out)).output.newest()) else []


def fetched(folder, out="runs/train"):
    invoke("output", out, "--to", folder)
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_it_gets_torchruns_variables_and_its_arguments_as_typed(script, tmp_path, monkeypatch):
    script("""
        assert __name__ == "__main__" and sys.path[0] == os.path.dirname(__file__) and "torch" not in sys.modules
        (out / f"{rank}.json").write_text(json.dumps({"env": dict(os.environ), "args": sys.argv[1:]}))
        print("The token is", os.environ["HF_TOKEN"])
    """)
    misleading = {"RANK": "7", "MASTER_PORT": "1", "PET_NNODES": "9", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in (misleading | {"HF_TOKEN": "made-up-12345678"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OMP_NUM_THREADS")
    args = ["--out", "a b", "$(HOME)", "train.steps=3", "--", "", "-x", "--to=$GENK8S_OUTPUT/x"]
    result = run_to_end("--", *args, procs=2)
    assert result.returncode == 0 and "genk8s output runs/train" in result.stdout, result.stdout + result.stderr
    seen = json.loads(fetched(tmp_path / "got")["1.json"])
    env = seen["env"]
    assert seen["args"] == [*args[:-1], f"--to={env['GENK8S_OUTPUT']}/x"]
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "OMP_NUM_THREADS", "MASTER_ADDR")
    assert [env[name] for name in names] == ["1", "1", "2", "2", "0", "1", "127.0.0.1"]
    assert env["TORCHELASTIC_USE_AGENT_STORE"] == "False" and env["MASTER_PORT"] != "1" and "PET_NNODES" not in env

    summary = summarize(Run("runs/train"))
    assert (summary["state"], summary["step"], summary["settings"]["args"]) == ("finished", None, args)
    assert re.search(r"\[rank 1\] \S+ The token is \*\*\*", invoke("logs", "runs/train").output)
    assert "2 files" in invoke("inspect", "runs/train").output
    invoke("report", "runs/train")
    assert "Output: 2 files" in (tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="output of other arguments"):
        invoke("run", "train.py", "--", "--other")
    for command in ("sample", "eval", "export --out a.safetensors", "fork --out forked"):
        with pytest.raises(UserError, match=r"run of the script train\.py, and this command needs a Task"):
            invoke(*command.split(), "runs/train")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"GENK8S_CORES": "1"}, "1 PASSIVE 1000"),
        ({"GENK8S_CORES": "1", "OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "ACTIVE"}, "3 ACTIVE None"),
    ],
)
def test_a_single_rank_keeps_to_its_pods_cores_unless_the_user_chose(script, monkeypatch, variables, expected):
    script("""print("Threads:", *map(os.environ.get, ["OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"]))""")
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert f"Threads: {expected}" in run_to_end().stdout


def test_retries_go_on_while_it_stores_new_output_and_end_when_the_error_recurs(script):
    script("""
        print(restarts, file=open(out / "train.log", "a"))
        if (done := len(list(out.glob("*.pt")))) < 3:
            (out / f"{done}.pt").write_text("whole")
        else:
            with open(out / "0.pt", "w") as file:
                file.write("ha")
                1 / 0
        1 / 0
    """)
    result = run_to_end("recovery.max_failures=2")
    assert result.returncode == 1 and "same error came twice with no new output" in result.stderr
    summary = summarize(Run("runs/train"))
    assert (summary["state"], causes(summary)) == ("failed", ["error"] * 4)
    assert re.match(r'Traceback .*\n  File "\S+train.py", line', summary["error"]["traceback"])
    assert {file.size for path, file in Run("runs/train").output.newest().files.items() if ".pt" in path} == {5}


def test_crashes_without_new_output_are_bounded(script):
    script("os.kill(os.getpid(), signal.SIGKILL)")
    assert "failed 2 times without storing new output" in run_to_end("recovery.max_failures=2").stderr


def test_a_log_that_is_open_at_a_preemption_keeps_its_whole_lines(script, start, tmp_path):
    script("""
        log, table = open(out / "loss.csv", "a"), open(out / "results.csv", "w")
        for file in (log, table):
            print("1,0.5\\n2,0.", end="", file=file, flush=True)
        print("written", flush=True)
        time.sleep(600)
    """)
    process = start("train.py", "metrics.port=null")
    wait_for(lambda: "written" in process.output, "the lines")
    process.terminate()
    process.exit_code()
    assert fetched(tmp_path / "got") == {"loss.csv": "1,0.5\n"}


def test_a_save_on_sigterm_is_stored_and_exit_0_is_then_no_finish(script, start, tmp_path):
    script("""
        def leave(*_):
            (out / "last.pt").write_text("saved on the way out")
            sys.exit(0)
        signal.signal(signal.SIGTERM, leave)
        print("child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        time.sleep(600)
    """)
    launcher = start("train.py", "--procs", 1, "metrics.port=0")
    child = int(wait_for(lambda: re.search(r"child (\d+)", launcher.output), "the script")[1])
    metrics = wait_for(launcher.metrics, "the metrics")
    assert metrics["genk8s_world_size"][0].value == 1 and not [name for name in metrics if re.search("age|step", name)]
    assert "Something on" in run_to_end().stderr
    launcher.terminate()
    assert launcher.exit_code() == 1 and not psutil.pid_exists(child)
    summary = summarize(Run("runs/train"))
    assert (summary["state"], causes(summary)) == ("interrupted", ["preempted"])
    assert fetched(tmp_path / "got") == {"last.pt": "saved on the way out"}


def test_after_a_hard_kill_only_whole_files_come_back_and_no_child_is_left(script, start, location):
    script("""
        if (out / "last.pt").exists():
            sys.exit(print("found", {path.name: path.read_text() for path in out.iterdir()}))
        log = open(out / "train.log", "w", buffering=1)
        print("begun", file=log)
        (out / "last.pt").write_text("whole")
        while not os.path.exists("go"):
            time.sleep(0.05)
        (half := open(out / "last.pt", "w", buffering=1)).write("ha\\n")
        time.sleep(1.5)
        print("pids", os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        time.sleep(600)
    """)
    launcher = start("train.py", "--procs", 1, "--out", location, *QUICK)
    wait_for(lambda: stored(location), "the first save")
    os.mknod("go")
    pids = wait_for(lambda: re.search(r"pids (\d+) (\d+)", launcher.output), "the second save").groups()
    launcher.kill()
    wait_for(lambda: not any(psutil.pid_exists(int(pid)) for pid in pids), "its processes to end", 20)
    assert "found {'last.pt': 'whole'}" in run_to_end("--out", location).stdout


def test_a_job_is_not_finished_until_its_output_is_stored(script, start, bucket, proxy):
    script("(out / 'model.pt').write_text('trained')")
    proxy.rule = lambda exchange: refusal(503, "SlowDown") if "/script-output/parts/" in exchange.path else None
    launcher = start("train.py", "--procs", 1, "--out", f"{bucket}/a", "checkpoint.retry_seconds=1", *QUICK)
    wait_for(lambda: "The output is not stored yet" in launcher.output, "a failed upload")
    assert launcher.is_running and summarize(Run(f"{bucket}/a"))["state"] == "running"
    proxy.rule = lambda exchange: None
    assert launcher.exit_code() == 0 and stored(f"{bucket}/a") == ["model.pt"]


def test_nodes_that_come_and_go_all_resume_from_one_whole_save(script, new_job, tmp_path):
    path = script("""
        print(f"attempt {restarts} of {os.environ['WORLD_SIZE']} finds", sorted(p.name for p in out.glob("*/*")))
        (out / f"step_{restarts}").mkdir()
        (out / f"step_{restarts}/{restarts}-{rank}.pt").write_text("share")
        while os.path.exists(Path(__file__).with_name("job-0") / "slow"):
            time.sleep(0.05)
        time.sleep(rank)
        (out / f"done_{rank}").touch()
    """)
    job = new_job(tmp_path / "run", *QUICK, nodes="2", recipe=(), family=path)
    first, second = job.add_nodes(2)
    wait_for(lambda: len(stored(job.out)) == 2, "both shares")
    first.kill()
    third = job.add_node()
    for node in (second, third):
        wait_for(lambda node=node: "attempt 1 of 2 finds ['0-0.pt', '0-1.pt']" in node.output, "the restart")
    job.switch("slow").unlink()
    assert [node.exit_code() for node in (second, third, job.rendezvous)] == [0, 0, 0]
    assert causes(job.summary()) == ["node_lost", "finished"]
    assert stored(job.out)[:2] == ["done_0", "done_1"] and len(stored(job.out)) == 6


def test_the_first_error_is_not_that_of_a_rank_that_lost_its_peer(script, new_job, tmp_path):
    path = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 1:
            dist.destroy_process_group()
            time.sleep(1)
            raise ValueError("a bad batch")
        dist.all_reduce(torch.ones(1))
    """)
    job = new_job(tmp_path / "run", "recovery.max_failures=1", *QUICK, nodes="2", recipe=(), family=path)
    assert [node.exit_code() for node in job.add_nodes(2)] == [2, 2]
    error = job.summary()["error"]
    assert (error["rank"], error["message"]) == (1, "ValueError: a bad batch")
    assert any("RuntimeError" in line for line in Run(job.out).logs(0))


def test_the_accelerate_example_resumes_after_a_kill(start, tmp_path):
    example, out = shutil.copy(ROOT / "examples/accelerate_script.py", tmp_path), tmp_path / "run"
    assert "genk8s" not in (ROOT / "examples/accelerate_script.py").read_text()
    command = [example, "--procs", 2, "--out", out, *QUICK, "--", "--output-dir", "$GENK8S_OUTPUT", "--save-every", 10]
    launcher = start(*command, "--epochs", 100000)
    wait_for(lambda: stored(out), "a save")
    launcher.signal_all(signal.SIGKILL)
    launcher.exit_code()
    newest = max(path.partition("/")[0] for path in stored(out))
    assert {f"{newest}/random_states_{rank}.pkl" for rank in (0, 1)} < set(stored(out))
    done = int(newest.removeprefix("epoch_"))
    again = start(*command, "--epochs", done + 10)
    assert again.exit_code() == 0 and f"Resumed after epoch {done}\n" in again.output
    assert {"final/model.safetensors", f"epoch_{done + 10:06d}/optimizer.bin"} < set(stored(out))
    invoke("output", out, "--to", tmp_path / "got")
    optimizer = torch.load(tmp_path / f"got/epoch_{done + 10:06d}/optimizer.bin", weights_only=True)
    assert optimizer["state"][0]["step"] == (done + 10) * 2048 // (2 * 64)
