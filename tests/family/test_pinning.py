"""A job keeps the code that it began with."""

import sys

import pytest

from genk8s.terminal.run_summary import describe_run
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.support.job import causes
from tests.support.programs import genk8s
from tests.support.training import TOY

FAMILY = """
from genk8s_trainers.family import find_family

Base = find_family("{toy}").load_task()

class Mine(Base):
    def build_model(self):
        from parts import scale

        model = super().build_model()
        model.offset *= scale.FACTOR
        model.register_forward_hook(lambda *call: call[2] | {{"loss": call[2]["loss"] * scale.FACTOR}})
        return model
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/scale.py").write_text("FACTOR = 1\n")
    (tmp_path / "parts/unused.py").write_text("")
    (tmp_path / "mine.py").write_text(FAMILY.format(toy=TOY))
    return tmp_path


def test_the_digest_covers_what_the_family_imports_and_no_library(project, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    family = find_family(f"{project}/mine.py:Mine")
    before = family.pin_code().digests
    assert list(before) == ["genk8s_trainers", "mine.py", "parts/scale.py"]
    (project / "parts/unused.py").write_text("x = 1")
    assert family.pin_code().digests == before


def test_edits_reach_neither_a_restarted_worker_nor_the_job_through_a_newcomer(new_job, project):
    job = new_job(project / "run", nodes="1:2", family=f"{project}/mine.py:Mine")
    job.add_node()
    job.wait_until_training(1)
    (project / "parts/scale.py").write_text("FACTOR = -100\n")
    newcomer = job.add_node()
    assert newcomer.exit_code() == 128
    assert "other code than its job began with, in parts/scale.py" in newcomer.output
    (project / "mine.py").unlink()
    job.fire("raise-0")
    assert causes(job.finish()) == ["error", "finished"]


def test_a_resume_on_changed_code_says_so_and_records_it(project):
    command = ["run", "mine.py:Mine", "--out", "run"]
    genk8s(*command, "train.stop_at=5", cwd=project)
    (project / "parts/scale.py").write_text("FACTOR = 2.0\n")
    assert "Changed code: parts/scale.py, from step 5" in genk8s(*command, cwd=project).stdout
    assert "at step 5: code of parts/scale.py" in describe_run(summarize(Run(str(project / "run"))))


def test_scores_from_edited_code_say_so_and_replace_no_others(project):
    genk8s("run", "mine.py:Mine", "--out", "run", "train.steps=2", cwd=project)
    genk8s("eval", "run", cwd=project)
    (project / "parts/scale.py").write_text("FACTOR = 2.0\n")
    result = genk8s("eval", "run", cwd=project)
    assert "The code has changed since step 2 was trained, in parts/scale.py" in result.stdout + result.stderr
    assert len(list(project.glob("run/evaluations/*.json"))) == 2
