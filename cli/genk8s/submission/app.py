"""Convert a `JobSpec` to a TorchX `AppDef`, and back."""

import dataclasses
import json

from torchx.specs import AppDef, Resource, Role, VolumeMount, macros

from genk8s.cluster import labels
from genk8s.submission.job_spec import JobSpec
from genk8s_trainers.family import MAIN_PRESET

_WORK_KEY = "genk8s.io/work"
_UNSET = -1
_SECONDS_TO_LEAVE = 5
"""This much of the grace period is reserved for the launcher to record why its workers stopped."""


def to_app(work: JobSpec) -> AppDef:
    """Build an app with a role for the workers and, when several nodes train, one for the rendezvous server."""
    workers = _role(work, labels.WORKER, _launcher_arguments(work) if work.trains else _batch_arguments(work))
    workers.num_replicas, workers.min_replicas = work.max_nodes, work.min_nodes
    # TorchX counts whole cores and megabytes; the capabilities keep Kubernetes' own amounts.
    workers.resource = Resource(_UNSET, work.gpus, _UNSET, {"cpu": work.cpu, "memory": work.memory})
    if work.metrics_port:
        workers.port_map = {labels.METRICS_PORT_NAME: work.metrics_port}
    roles = [workers]
    if work.max_nodes > 1 and work.trains:
        arguments = ["-m", "genk8s_trainers.rendezvous", "--port", str(labels.RENDEZVOUS_PORT)]
        server = _role(work, labels.RENDEZVOUS, [*arguments, "--job-id", work.job_id])
        server.resource = Resource(_UNSET, 0, _UNSET, {"cpu": "50m", "memory": "256Mi"})
        server.port_map = {labels.RENDEZVOUS: labels.RENDEZVOUS_PORT}
        roles.append(server)
    return AppDef(work.name, roles, {_WORK_KEY: json.dumps(dataclasses.asdict(work))})


def spec_of(app: AppDef) -> JobSpec | None:
    """Return the spec that `to_app` stored in the app, or None if another TorchX component made the app."""
    return JobSpec(**json.loads(app.metadata[_WORK_KEY])) if _WORK_KEY in app.metadata else None


def completed(app: AppDef, work: JobSpec) -> AppDef:
    """Fill in the image and `--out`. They may come from the namespace's defaults, which only the scheduler reads."""
    roles = []
    for role in app.roles:
        out = [] if "--out" in role.args else _out(work, role.name)
        roles.append(dataclasses.replace(role, image=role.image or work.image, args=role.args + out))
    return dataclasses.replace(app, roles=roles)


def _role(work: JobSpec, name: str, arguments: list[str]) -> Role:
    return Role(
        name=name,
        image=work.image,
        entrypoint="python",
        args=arguments + _out(work, name),
        env={variable: _literal(value) for variable, value in work.env.items()},
        mounts=[VolumeMount(volume["claim"], volume["path"], volume["readOnly"]) for volume in work.volumes],
    )


def _launcher_arguments(work: JobSpec) -> list[str]:
    # A fork or an import has its own settings. The pod looks for those, as the client may have no access to the run.
    preset = ["--preset", _literal(work.preset)] if work.preset else ["--default-preset", MAIN_PRESET]
    arguments = ["-m", "genk8s_trainers.launcher", _family(work), *map(_literal, work.overrides), *preset]
    arguments += ["--name", macros.app_id, "--job-id", work.job_id, "--nodes", work.nodes, "--procs", str(work.procs)]
    arguments += ["--grace", str(max(work.grace - _SECONDS_TO_LEAVE, 1))]
    arguments += ["--gpus", str(work.gpus)] if work.gpus else []
    if work.max_nodes > 1:
        arguments += ["--rendezvous", f"{labels.rendezvous_name(macros.app_id)}:{labels.RENDEZVOUS_PORT}"]
    return arguments


def _batch_arguments(work: JobSpec) -> list[str]:
    arguments = ["-m", "genk8s_trainers.batch", work.task, _literal(work.source), *map(_literal, work.overrides)]
    arguments += ["--family", _family(work), *(["--preset", _literal(work.preset)] if work.preset else [])]
    arguments += [word for run in work.companions for word in ("--with", _literal(run))]
    numbers = {"--step": work.step, "--count": work.count, "--procs": work.procs, "--gpus": work.gpus or None}
    arguments += [word for flag, number in numbers.items() if number is not None for word in (flag, str(number))]
    return [*arguments, "--job-id", work.job_id]


def _family(work: JobSpec) -> str:
    return _literal(work.family_file or work.family)


def _out(work: JobSpec, role: str) -> list[str]:
    """The arguments that depend on where the job's results go."""
    if not work.out:
        return []
    code = ["--code", _literal(f"{work.code_home}/{work.code_key}")] if work.code_key and role == labels.WORKER else []
    return ["--out", _literal(work.out), *code]


def _literal(text: str) -> str:
    """Hide a user's text from TorchX's macros."""
    return text.replace("$", "$$")
