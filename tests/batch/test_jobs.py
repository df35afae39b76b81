"""What the pods of a job do together, through the store alone."""

import io
import json
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.batch.sample import Sample
from genk8s_trainers.batch.score import Score
from genk8s_trainers.batch.shared_job import SharedJob, StoredModel
from genk8s_trainers.distributed.work_sharing import even_ranges
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.store import open_store
from tests.support.painter import PAINTER
from tests.support.programs import invoke


def files_in(place):
    store = open_store(str(place))
    return {key: store.read(key) for key in store.sizes()}


@given(st.integers(0, 1000), st.integers(1, 300))
def test_parts_cover_the_work_once(count, most):
    parts = even_ranges(count, most)
    assert [number for part in parts for number in part] == list(range(count))
    assert all(parts) and len(parts) == min(count, most)


def test_a_stopped_pod_leaves_its_part_to_the_others(painted, bucket, proxy, tmp_path):
    run = shutil.copytree(painted, tmp_path / "run")
    command = [sys.executable, "-m", "genk8s_trainers.batch", "sample", run, "sample.batch=2", "--count", "9"]

    def stop_in_the_third_part(exchange):
        if "part-00002" in exchange.path:
            pod.terminate()

    with subprocess.Popen([*command, "--out", bucket, "--job-id", "j", "--family", PAINTER]) as pod:
        proxy.rule = stop_in_the_third_part
    assert pod.returncode == 128 + signal.SIGTERM
    assert not open_store(str(run)).sizes("jobs/j/work/samples/claims/")
    proxy.seen.clear()

    model = StoredModel(str(run), None, ["sample.batch=2"])
    assert Sample(model, f"{run}/jobs/j", 9, bucket)()["files"] == 9
    assert len([path for method, path in proxy.seen if method == "PUT" and ".genk8s-samples" not in path]) == 5
    Sample(model, f"{run}/jobs/alone", 9, str(tmp_path / "alone"))()
    assert files_in(bucket) == files_in(tmp_path / "alone")
    assert len({content for key, content in files_in(bucket).items() if key.startswith("part-")}) == 9


def test_a_small_job_draws_what_the_command_draws(painted, tmp_path):
    Sample(StoredModel(str(painted), 1, []), str(tmp_path / "meeting"), 3, str(tmp_path / "job"))()
    invoke("sample", painted, "--count", 3, "--step", 1, "--out", tmp_path / "desk")
    at_the_command = files_in(tmp_path / "desk")
    assert files_in(tmp_path / "job") == at_the_command
    listed = json.loads(at_the_command.pop(".genk8s-samples.json"))["files"]
    assert list(listed) == sorted(at_the_command)


def test_jobs_and_the_command_replace_each_others_draws_whole(painted, location, tmp_path):
    def job(name, count):
        Sample(StoredModel(str(painted), None, ["sample.batch=2"]), str(tmp_path / name), count, location)()

    def drawn():
        return sorted(key.partition("/")[0] for key in files_in(location) if key.endswith(".png"))

    open_store(location).write("part-00002/notes.txt", b"mine")
    job("first", 6)
    job("second", 3)
    assert drawn() == ["part-00000", "part-00000", "part-00001"]
    invoke("sample", painted, "--count", 2, "--out", location)
    assert len(drawn()) == 2 and not any(name.startswith("part-") for name in drawn())
    job("third", 4)
    assert drawn() == ["part-00000", "part-00000", "part-00001", "part-00001"]
    assert files_in(location)["part-00002/notes.txt"] == b"mine"


def test_a_job_is_refused_at_once_if_its_joined_file_is_the_users(painted, location, tmp_path, monkeypatch):
    monkeypatch.setattr(find_family(PAINTER).load_task(), "sample_part", lambda *_: iter([("y.csv", b"y\n1\n")]))
    open_store(location).write("y.csv", b"mine")
    with pytest.raises(UserError, match=r"y\.csv exists"):
        Sample(StoredModel(str(painted), None, ["sample.batch=4"]), str(tmp_path / "meeting"), 10, location)()
    assert files_in(location) == {"y.csv": b"mine"}


@pytest.mark.parametrize("count", [0, -1, 10**12])
def test_an_absurd_count_is_refused(count):
    with pytest.raises(UserError, match="--count"):
        Sample(StoredModel("run", None, []), "meeting", count, "out")
    for command in (["sample", "run"], ["submit", "sample", "s3://bucket/run", "--dry-run"]):
        assert invoke(*command, "--count", count).exit_code == 2


def test_without_a_count_a_job_takes_the_familys(painted, tmp_path, monkeypatch):
    monkeypatch.setattr(find_family(PAINTER).load_task(), "usual_count", lambda _: 21)
    job = Sample(StoredModel(str(painted), None, ["sample.batch=8"]), str(tmp_path / "meeting"), None, str(tmp_path))
    assert job()["files"] == 21


def test_the_parts_arrays_are_joined_in_order(painted, location, tmp_path, monkeypatch):
    def sample_part(self, model, indices):
        np.savez(file := io.BytesIO(), np.array(indices, np.uint8)[:, None].repeat(3, 1), np.array(indices))
        yield "samples.npz", file.getvalue()

    monkeypatch.setattr(find_family(PAINTER).load_task(), "sample_part", sample_part)
    Sample(StoredModel(str(painted), None, ["sample.batch=4"]), str(tmp_path / "meeting"), 10, location)()
    joined = np.load(io.BytesIO(open_store(location).read("samples.npz")))
    assert joined["arr_0"].tolist() == [[number] * 3 for number in range(10)]
    assert (joined["arr_0"].dtype, joined["arr_1"].tolist()) == (np.uint8, list(range(10)))


def test_pods_agree_on_the_step_share_the_parts_and_clear_up(painted, location):
    done, both = [], threading.Barrier(2, timeout=60)

    def work(trained, sharing):
        def part(number):
            if number < 2:
                both.wait()
            done.append(number)
            return bytes([number])

        return {"step": trained.step, "parts": list(b"".join(sharing.map("parts", 6, part)))}

    def pod(step):
        return SharedJob(location).hold(StoredModel(str(painted), step, []), work)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(pod, (1, 60))
    assert first == second and first["parts"] == list(range(6))
    assert set(done) == set(range(6))
    done.clear()
    assert (pod(None), done) == (first, [])
    assert not open_store(location).sizes("work/")


def test_a_job_scores_as_the_command_does_and_keeps_the_real_features(painted, bucket):
    few = ["eval.count=12", "eval.batch=5"]
    report = Score(StoredModel(str(painted), None, few), f"{bucket}/meeting", f"{bucket}/features")()
    assert report["scores"] == json.loads(invoke("eval", painted, *few, "--json").stdout)["scores"]
    assert len(open_store(bucket).sizes("features/")) == 3


def test_a_pod_reports_a_mistake_as_final(tmp_path):
    command = [sys.executable, "-m", "genk8s_trainers.batch", "eval", tmp_path, "--job-id", "j"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "There is no run" in result.stderr
