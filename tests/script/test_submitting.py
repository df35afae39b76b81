"""Scripts, and a user's own code, on their way to a cluster."""

import os
import re
import sys
from unittest import mock

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from genk8s.submission import component, helm, scheduler
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.run_spec import split_args
from genk8s_trainers.runs import Run
from tests.charts.rendering import ANYWHERE, by_name, helm_template, render
from tests.cli.submission.plans import as_the_kubelet_passes, container_of, plan, plan_app
from tests.support.package_index import PackageIndex
from tests.support.programs import ROOT, invoke, program

TASK = "from genk8s_trainers.engine.task import Task as Base\nclass Mine(Base[None]): ...\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(program('helm'))}{os.pathsep}{os.environ['PATH']}")  # noqa: PTH120
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my train.py").write_text("import tiny_package\n")
    return tmp_path


def plan_script(*args, kind="job", via=None, **flags):
    app = component.script(*args, **{"file": "my train.py", "code": ".", "name": "r"} | flags)
    return plan_app(app, kind=kind, via=via, skip_checks=False)


def assert_routes_agree(submission):
    assert by_name(yaml.load_all(helm.template(submission.job), yaml.CSafeLoader)) == by_name(submission.objects)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("$(){}-= "), max_size=8)),
    st.sampled_from(["pytorchjob", "job", "trainjob"]),
)
@example(["--out", "a b", "$(HOME)", "${app_id}", "$$", "a=1", "--", "", "1e-4", "$GENK8S_OUTPUT"], "pytorchjob")
@example(["--code", "null"], "trainjob")
def test_arguments_reach_the_pod_as_typed_by_both_routes(args, kind):
    submission = plan_script(*args, kind=kind, nodes="1:2")
    own, passed = split_args([as_the_kubelet_passes(word) for word in container_of(submission)["args"]])
    assert passed == args
    assert own[2] == "./my train.py" and own[-4:-1] == ["--out", "s3://team/ml/runs/r", "--code"]
    assert "genk8s-base" in container_of(submission)["image"]
    assert_routes_agree(submission)


def test_a_family_in_a_file_takes_the_helm_route():
    folder = ROOT / "tests/support"
    assert_routes_agree(plan(family=f"{folder}/toy.py:Toy", code=str(folder), via="helm"))


@pytest.fixture
def schedule(bucket):
    """Submits with everything but the cluster, and returns the submission as it would have been created."""

    def run(**flags):
        planned = mock.Mock(request=plan_script("--lr", "1", out=f"{bucket}/run", **flags))
        with (
            mock.patch.object(scheduler, "Cluster"),
            mock.patch.object(scheduler, "_check"),
            mock.patch.object(scheduler.creation, "create") as create,
        ):
            scheduler.Genk8sScheduler("test").schedule(planned)
        assert create.call_args.args[1] == planned.request.objects
        return planned.request

    return run


def test_requirements_are_checked_stored_and_named_by_every_route(schedule, bucket, project, monkeypatch):
    with PackageIndex() as index:
        index.configure(monkeypatch)
        index.add("tiny-package")
        with pytest.raises(UserError, match="imports tiny_package"):
            schedule()
        (project / "requirements.txt").write_text("no-such-package")
        with pytest.raises(UserError, match="no-such-package"):
            schedule(requirements="requirements.txt")
        assert Run(f"{bucket}/run").store.sizes() == {}
        (project / "requirements.txt").write_text("tiny-package")
        submission = schedule(requirements="requirements.txt")
    flag, url, *rest = container_of(submission)["args"][-5:]
    assert (flag, rest) == ("--requirements", ["--", "--lr", "1"])
    assert b"tiny-package" in Run(f"{bucket}/run").store.read(url.removeprefix(f"{bucket}/run/"))
    assert_routes_agree(submission)
    assert url in container_of(schedule())["args"]

    values = invoke("upload", "my train.py", "--code", ".", "--out", f"{bucket}/run").stdout
    job = render("genk8s-job", "--set", "platform.imageRegistry=r,kind=job", values=values)["Job", "r"]
    assert job["spec"]["template"]["spec"]["containers"][0]["args"][-4:] == container_of(submission)["args"][-7:-3]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run missing.py", "There is no script missing.py. Check the path"),
        ("submit missing.py --code .", "There is no script missing.py"),
        ("submit ok.py", "Add --code"),
        ("run broken.py", "not valid Python"),
        ("run task.py", "you probably meant task.py:Mine"),
        ("submit task.py --code .", "you probably meant task.py:Mine"),
        ("run ok.py train.steps=3", "after `--`"),
        ("run ok.py --config a.yaml", "after `--`"),
        ("submit ok.py --code . --preset tiny", "after `--`"),
        ("run ok.py -- --password hunter2", "secret"),
        ("run ok.py -- --hub-token=abcd1234efgh", "secret"),
        ("submit ok.py --code . -- db.password=hunter2", "secret"),
        ("submit ok.py --code . -- https://me:hunter2@example.com/data", "secret"),
        ("check ok.py", "needs a Task"),
        ("submit prepare ok.py s3://a/b --code .", "needs a Task"),
    ],
)
def test_a_mistake_is_named_before_anything_is_created(project, line, words):
    for name, text in {"ok.py": "", "broken.py": "def", "task.py": TASK}.items():
        (project / name).write_text(text)
    with pytest.raises(UserError, match=re.escape(words)) as refusal:
        invoke(*line.split())
    assert "hunter2" not in str(refusal.value) and not (project / "runs").exists()


def test_arguments_about_tokens_and_keys_are_no_secrets():
    args = ["--pad_token", "<pad>", "--max-tokens", "2048", "--tokenizer", "gpt2", "--text_key", "caption"]
    assert container_of(plan_script(*args))["args"][-len(args) :] == args


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("args: [a]", "args are for a script"),
        ("file: ./train.py", "do not have ./train.py"),
        ("code: s3://a/code/b.zip", "Set file"),
        ("{file: /train.py, args: [--password, hunter2]}", "Secret"),
    ],
)
def test_the_chart_names_a_mistake(values, words):
    assert words in helm_template("genk8s-job", *ANYWHERE, values=values).stderr
