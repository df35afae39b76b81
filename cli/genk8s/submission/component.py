"""The TorchX components `genk8s.train` and `genk8s.script`."""

# TorchX reads this signature as source, and knows only typing's older spellings.
# ruff: noqa: UP006, UP035, UP045
from typing import List, Optional

from torchx.specs import AppDef

from genk8s.submission import app, job_spec, settings
from genk8s.submission.flags import Flags


def train(
    *overrides: str,
    family: str,
    preset: Optional[str] = None,
    config: Optional[str] = None,
    nodes: str = "1",
    gpus: int = 0,
    procs: Optional[int] = None,
    name: Optional[str] = None,
    image: Optional[str] = None,
    out: Optional[str] = None,
    cpu: Optional[str] = None,
    memory: Optional[str] = None,
    env: Optional[List[str]] = None,
    volumes: Optional[List[str]] = None,
    grace: int = job_spec.GRACE_SECONDS,
    code: Optional[str] = None,
    requirements: Optional[str] = None,
) -> AppDef:
    """Train a model family under the elastic launcher.

    Args:
        overrides: settings, each as key=value
        family: a model family; see `genk8s families`
        preset: what a new run starts from; by default the family's main preset
        config: a YAML or JSON file of settings
        nodes: N, or MIN:MAX for an elastic job
        gpus: GPUs in each pod
        procs: processes in each pod; by default one for each GPU, or one
        name: the job's name; by default the family's, with a random ending
        image: by default the platform's image of the family
        out: the run; by default <bucket>/runs/<name>
        cpu: cores that each pod reserves
        memory: memory of each pod, such as 64Gi
        env: environment variables, each as NAME=VALUE
        volumes: volume claims to mount, each as CLAIM:/PATH[:ro]
        grace: seconds that a pod gets to save when it is told to stop
        code: a folder to upload, for a family given as file.py:Name
        requirements: a file of packages that pods install beside the image's
    """
    flags = Flags(
        preset, config, nodes, gpus, procs, name, image, out, cpu, memory, env, volumes, grace, code, requirements
    )
    return app.to_app(settings.training_spec(flags, family, overrides))


def script(
    *args: str,
    file: str,
    code: str,
    overrides: Optional[List[str]] = None,
    nodes: str = "1",
    gpus: int = 0,
    procs: Optional[int] = None,
    name: Optional[str] = None,
    image: Optional[str] = None,
    out: Optional[str] = None,
    cpu: Optional[str] = None,
    memory: Optional[str] = None,
    env: Optional[List[str]] = None,
    volumes: Optional[List[str]] = None,
    grace: int = job_spec.GRACE_SECONDS,
    requirements: Optional[str] = None,
) -> AppDef:
    """Run an unchanged torchrun script under the elastic launcher.

    Args:
        args: the script's own arguments
        file: the script
        code: the folder to upload, which holds it
        overrides: the launcher's settings, each as key=value
        nodes: N, or MIN:MAX for an elastic job
        gpus: GPUs in each pod
        procs: processes in each pod; by default one for each GPU, or one
        name: the job's name; by default the script's, with a random ending
        image: by default the platform's base image
        out: the run; by default <bucket>/runs/<name>
        cpu: cores that each pod reserves
        memory: memory of each pod, such as 64Gi
        env: environment variables, each as NAME=VALUE
        volumes: volume claims to mount, each as CLAIM:/PATH[:ro]
        grace: seconds that a pod gets to save when it is told to stop
        requirements: a file of packages that pods install beside the image's
    """
    flags = Flags(
        None, None, nodes, gpus, procs, name, image, out, cpu, memory, env, volumes, grace, code, requirements
    )
    return app.to_app(settings.training_spec(flags, file, overrides or (), args))
