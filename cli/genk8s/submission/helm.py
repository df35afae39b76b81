"""The Helm route: the same job, as a release of the job chart."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from genk8s.cluster.client import CONFIG_MAP, SECRET, Cluster, KubeObject, explain_refusal
from genk8s.cluster.releases import JOB_CHART, forget_release
from genk8s.submission.creation import removing_on_failure
from genk8s.submission.defaults import camel_case
from genk8s.submission.pods import JobPlan
from genk8s_trainers.errors import Genk8sError, UserError

_PACKAGE = Path(__file__).parents[1]
# The chart only trains, and takes URLs in the place of local files, so it lacks these fields of a `JobSpec`.
_OF_OTHER_TASKS = (
    "task",
    "family_file",
    "code_folder",
    "code_key",
    "requirements_file",
    "lock_key",
    "source",
    "more_sources",
    "search",
    "companions",
    "step",
    "count",
    "data_name",
)


def chart_folder(name: str) -> Path:
    """A wheel holds the charts inside the package; a checkout has them at its top."""
    packaged = _PACKAGE / "charts" / name
    return packaged if packaged.is_dir() else _PACKAGE.parents[1] / "charts" / name


def chart_values(job: JobPlan) -> dict[str, Any]:
    spec = job.spec
    if spec is None:
        raise UserError("The job chart runs only genk8s's own components. Leave out via=helm.")
    values = dataclasses.asdict(spec) | dataclasses.asdict(job.placement)
    for name in ("name", "is_named", "min_nodes", "max_nodes", *_OF_OTHER_TASKS):
        del values[name]
    defaults = dataclasses.asdict(job.defaults)
    del defaults["autoscaling"]
    # The client has already checked the config, perhaps for a family that the chart does not know.
    values |= {"nodes": spec.nodes, "check_settings": False, "platform": _camel_keys(defaults)}
    values |= {"file": spec.family_file, "code": spec.code_url, "requirements": spec.lock_url}
    if spec.is_script:
        # The chart takes the name from the file, as it need not be one that a family could have.
        del values["family"]
    return _camel_keys(values)


def _camel_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {camel_case(name): value for name, value in values.items()}


def template(job: JobPlan) -> str:
    return _helm("template", job, [], {})


def install(cluster: Cluster, job: JobPlan, objects: list[KubeObject]) -> None:
    """`objects` are those that the chart will make, to be removed if it fails."""
    driver = os.environ.get("HELM_DRIVER") or _driver(cluster)
    flags = [f"--kube-context={cluster.context}"] if cluster.context else []
    try:
        with removing_on_failure(cluster, objects):
            _helm("install", job, flags, {"HELM_DRIVER": driver})
    except BaseException:
        with contextlib.suppress(Genk8sError):
            forget_release(cluster, job.name, job.job_id)
        raise


def _driver(cluster: Cluster) -> str:
    """Choose where Helm records the release. Its default is a Secret, which the researcher's role may not write."""
    for driver, resource in (("secret", SECRET), ("configmap", CONFIG_MAP)):
        if all(cluster.allows(verb, resource) for verb in ("list", "create", "update")):
            return driver
    raise UserError(
        f"Helm records a release in a Secret or a ConfigMap, and you may write neither in {cluster.namespace}. "
        "Leave out --via helm, or ask the administrator to set researchers.helm."
    )


def _helm(action: str, job: JobPlan, flags: list[str], environment: dict[str, str]) -> str:
    values = json.dumps(chart_values(job), ensure_ascii=False)
    program = shutil.which("helm")
    if program is None:
        raise UserError("helm is not on the PATH. Install it, or leave out --via helm.")
    # JSON is YAML, except that YAML folds or refuses these characters unless they are escaped.
    values = re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", values)
    command = [program, action, job.name, str(chart_folder(JOB_CHART)), "--values", "-", *flags]
    command += [f"--namespace={job.namespace}"] * bool(job.namespace)
    result = subprocess.run(command, input=values, capture_output=True, encoding="utf-8", env=os.environ | environment)
    if result.returncode == 0:
        return result.stdout
    message = result.stderr.partition("Error: ")[2].removeprefix("INSTALLATION FAILED: ") or result.stderr
    if "name that is still in use" in message:
        raise UserError(f"Helm already has a release {job.name}. Choose another --name, or `helm uninstall` it.")
    if action == "template":
        raise UserError(f"The job chart refuses this: {' '.join(message.split())}")
    raise explain_refusal(403 if "forbidden" in message else 400, message, "install", job.namespace or "")
