import os
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from genk8s.main import app
from genk8s_trainers.errors import UserError
from tests.cli.submission.plans import ANYWHERE
from tests.support.programs import assert_refused, free_port, genk8s, program


def test_a_dry_run_prints_only_yaml_with_no_cluster_and_no_torch():
    command = ["-X", "importtime", "-m", "genk8s", "submit", "randar", "--nodes", "4", "--gpus", "8", "--dry-run"]
    result = subprocess.run([sys.executable, *command, *ANYWHERE], capture_output=True, text=True, check=True)
    kinds = [manifest["kind"] for manifest in yaml.safe_load_all(result.stdout)]
    assert kinds == ["PyTorchJob", "Job", "Service", "NetworkPolicy"]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "kubeflow.training" in imported
    assert not imported & {"torch", "numpy", "boto3"}


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "genk8s", "submit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--nodes" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "torchx", "kubernetes", "boto3"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("randr", "Did you mean 'randar'"),
        ("randar --preset deme", "Did you mean 'demo'"),
        ("randar train.step=3", "Did you mean 'train.steps'"),
        ("randar train.steps=many", "whole number"),
        ("randar --preset tiny train.global_batch=4 --nodes 8", "without a sample"),
        ("randar train.device=cuda", "Add --gpus"),
        ("randar --config missing.yaml", "missing.yaml"),
        ("randar --name My.Job", "cannot name a job"),
        ("randar --name 1st", "cannot name a job"),
        ("randar --name a-rdzv", "kept for rendezvous"),
        (f"randar --name {'a' * 53}", "at most 52"),
        (f"randar --name {'a' * 47} --kind trainjob", "at most 46"),
        ("randar --nodes 0", "MIN:MAX"),
        ("randar --nodes 4:2", "MIN:MAX"),
        ("randar --nodes 1001", "MIN:MAX"),
        ("randar --gpus -1", "--gpus cannot be -1"),
        ("randar --gpus 2 --procs 4", "more than the 2 GPUs"),
        ("randar --kind jbo", "Did you mean 'job'"),
        ("randar --via kubectl", "helm, torchx"),
        ("randar --memory 64", "64Gi"),
        ("randar --cpu lots", "500m"),
        ("randar --env A", "NAME=VALUE"),
        ("randar --env WANDB_API_KEY=hunter2", "--secret"),
        ("randar --volume data", "CLAIM:/PATH"),
        ("randar --volume data:/tmp", "already mounted"),
        ("randar --toleration a:Never", "NoSchedule"),
        ("randar --node-selector gpu", "LABEL=VALUE"),
        ("randar --resource efa", "NAME=AMOUNT"),
        ("randar --resource nvidia.com/gpu=8", "--gpus"),
        ("randar --namespace A_b", "--namespace"),
        ("randar --out runs/a", "lost with its pod"),
        ("randar --out /tmp/a", "lost with its pod"),
        ("randar --out /data/a --volume data:/data:ro", "lost with its pod"),
        ("randar --out gs://bucket/a", "not supported"),
        ("randar --out s3://key:hunter2@bucket/a", "cannot hold credentials"),
        ("randar --pod-patch missing.yaml", "--pod-patch"),
    ],
)
def test_a_mistake_is_named_in_two_lines_at_most(arguments, words):
    result = CliRunner().invoke(app, ["submit", *ANYWHERE, "--dry-run", *arguments.split()])
    assert isinstance(result.exception, UserError), result.output
    message = str(result.exception)
    assert words in message
    assert len(message.splitlines()) <= 2
    assert "hunter2" not in message
    assert not result.stdout


@pytest.mark.parametrize("flags", [[], ANYWHERE, ["--dry-run"]])
def test_without_a_kubeconfig_it_says_so(flags):
    assert_refused(genk8s("submit", "randar", "--kind", "job", *flags, check=False), "no kubeconfig", "KUBECONFIG")


def test_a_cluster_that_is_down_is_named_but_a_dry_run_goes_on(tmp_path):
    server = f"https://127.0.0.1:{free_port()}"
    config = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a", "namespace": "ml"}}],
        "clusters": [{"name": "a", "cluster": {"server": server}}],
        "users": [{"name": "a", "user": {"token": "t"}}],
    }
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    options = {"check": False, "env": os.environ | {"KUBECONFIG": str(tmp_path / "config")}}
    assert_refused(genk8s("submit", "randar", **options), "Cannot reach", server)
    assert_refused(genk8s("submit", "randar", "--context", "b", *ANYWHERE, **options), "Unknown context 'b'")
    shown = genk8s("submit", "randar", "--dry-run", *ANYWHERE, **options)
    assert next(yaml.safe_load_all(shown.stdout))["metadata"]["namespace"] == "ml"
    assert "without the namespace's defaults" in shown.stderr
    doctor = genk8s("doctor", **options)
    assert doctor.returncode == 2
    assert doctor.stdout.startswith("failed") and server in doctor.stdout


def test_the_helm_route_needs_helm():
    arguments = ["submit", "randar", "--via", "helm", "--kind", "job", "--dry-run", *ANYWHERE]
    result = genk8s(*arguments, check=False, env=os.environ | {"PATH": ""})
    assert_refused(result, "helm is not on the PATH")
    shown = genk8s(*arguments, env=os.environ | {"PATH": os.path.dirname(program("helm"))})  # noqa: PTH120
    assert "# Source: genk8s-job/" in shown.stdout
