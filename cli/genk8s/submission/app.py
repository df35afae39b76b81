"""Convert a `JobSpec` to a TorchX `AppDef`, and back."""

import dataclasses
import json

from torchx.specs import AppDef, Resource, Role, VolumeMount, macros

from genk8s.cluster import labels
from genk8s.submission.job_spec import JobSpec
from genk8s_trainers.family import MAIN_PRESET
from genk8s_trainers.family.run_spec import split_args
from genk8s_trainers.sweeps.request import Search

_SPEC_KEY = "genk8s.io/work"
_UNSET = -1
_SECONDS_TO_LEAVE = 5
"""This much of the grace period is reserved for the launcher to record why its workers stopped."""


def to_app(spec: JobSpec) -> AppDef:
    """Build an app with a role for the workers and, when several nodes train, one for the rendezvous server."""
    arguments_of = {"train": _launcher_arguments, "sweep": _sweep_arguments}.get(spec.task, _batch_arguments)
    workers = _role(spec, labels.WORKER, arguments_of(spec))
    workers.num_replicas, workers.min_replicas = spec.max_nodes, spec.min_nodes
    # TorchX counts whole cores and megabytes; the capabilities keep Kubernetes' own amounts.
    workers.resource = Resource(_UNSET, spec.gpus, _UNSET, {"cpu": spec.cpu, "memory": spec.memory})
    if spec.metrics_port:
        workers.port_map = {labels.METRICS_PORT_NAME: spec.metrics_port}
    roles = [workers]
    if spec.max_nodes > 1 and spec.trains:
        arguments = ["-m", "genk8s_trainers.rendezvous", "--port", str(labels.RENDEZVOUS_PORT)]
        server = _role(spec, labels.RENDEZVOUS, [*arguments, "--job-id", spec.job_id])
        server.resource = Resource(_UNSET, 0, _UNSET, {"cpu": "50m", "memory": "256Mi"})
        server.port_map = {labels.RENDEZVOUS: labels.RENDEZVOUS_PORT}
        roles.append(server)
    return AppDef(spec.name, roles, {_SPEC_KEY: json.dumps(dataclasses.asdict(spec))})


def spec_of(app: AppDef) -> JobSpec | None:
    """Return the spec that `to_app` stored in the app, or None if another TorchX component made the app."""
    return JobSpec(**json.loads(app.metadata[_SPEC_KEY])) if _SPEC_KEY in app.metadata else None


def completed(app: AppDef, spec: JobSpec) -> AppDef:
    """Fill in the image, `--out` and the packages' lock, which only the scheduler may know."""
    roles = []
    for role in app.roles:
        own, _ = split_args(role.args)
        places = {flag: url for flag, url in _places(spec, role.name).items() if flag not in own}
        args = [*own, *_as_arguments(places), *role.args[len(own) :]]
        roles.append(dataclasses.replace(role, image=role.image or spec.image, args=args))
    return dataclasses.replace(app, roles=roles)


def _role(spec: JobSpec, name: str, arguments: list[str]) -> Role:
    script_args = ["--", *map(_literal, spec.args)] if spec.args and name == labels.WORKER else []
    return Role(
        name=name,
        image=spec.image,
        entrypoint="python",
        args=[*arguments, *_as_arguments(_places(spec, name)), *script_args],
        env={variable: _literal(value) for variable, value in spec.env.items()},
        mounts=[VolumeMount(volume["claim"], volume["path"], volume["readOnly"]) for volume in spec.volumes],
    )


def _launcher_arguments(spec: JobSpec) -> list[str]:
    # A fork or an import has its own settings. The pod looks for those, as the client may have no access to the run.
    preset = ["--preset", _literal(spec.preset)] if spec.preset else ["--default-preset", MAIN_PRESET]
    arguments = ["-m", "genk8s_trainers.launcher", _family(spec), *map(_literal, spec.overrides), *preset]
    arguments += ["--name", macros.app_id, "--job-id", spec.job_id, "--nodes", spec.nodes, *_of_one_node(spec)]
    if spec.max_nodes > 1:
        arguments += ["--rendezvous", f"{labels.rendezvous_name(macros.app_id)}:{labels.RENDEZVOUS_PORT}"]
    return arguments


def _sweep_arguments(spec: JobSpec) -> list[str]:
    words = [*spec.overrides, *Search(**spec.search).as_arguments(), *["--preset", spec.preset] * bool(spec.preset)]
    arguments = ["-m", "genk8s_trainers.sweeps", _family(spec), *map(_literal, words)]
    return [*arguments, "--name", macros.app_id, "--job-id", spec.job_id, *_of_one_node(spec)]


def _of_one_node(spec: JobSpec) -> list[str]:
    gpus = ["--gpus", str(spec.gpus)] if spec.gpus else []
    return ["--procs", str(spec.procs), "--grace", str(max(spec.grace - _SECONDS_TO_LEAVE, 1)), *gpus]


def _batch_arguments(spec: JobSpec) -> list[str]:
    arguments = ["-m", "genk8s_trainers.batch", spec.task, _literal(spec.source)]
    arguments += map(_literal, [*spec.more_sources, *spec.overrides])
    arguments += ["--family", _family(spec), *(["--preset", _literal(spec.preset)] if spec.preset else [])]
    arguments += [word for run in spec.companions for word in ("--with", _literal(run))]
    numbers = {"--step": spec.step, "--count": spec.count, "--procs": spec.procs, "--gpus": spec.gpus or None}
    arguments += [word for flag, number in numbers.items() if number is not None for word in (flag, str(number))]
    return [*arguments, "--job-id", spec.job_id]


def _family(spec: JobSpec) -> str:
    return _literal(spec.family_file or spec.family)


def _places(spec: JobSpec, role: str) -> dict[str, str]:
    """By flag, the URLs that depend on where the job's results go."""
    of_workers = {"--code": spec.code_url, "--requirements": spec.lock_url} if role == labels.WORKER else {}
    return {flag: url for flag, url in ({"--out": spec.out} | of_workers).items() if spec.out and url}


def _as_arguments(places: dict[str, str]) -> list[str]:
    return [word for flag, url in places.items() for word in (flag, _literal(url))]


def _literal(text: str) -> str:
    """Hide a user's text from TorchX's macros."""
    return text.replace("$", "$$")
