"""The command that proves the promises on a cluster, or on this machine."""

import inspect
import signal
from collections.abc import Callable
from typing import Annotated, Any

import typer

from genk8s.cluster.labels import MOST_NODES
from genk8s.commands.options import AsJson, needs_training_extra, print_result
from genk8s.commands.submit import submit
from genk8s.submission.placement import OPTIONS
from genk8s_trainers.errors import UserError

app = typer.Typer()

_POD_FLAGS = ("cpu", "memory", "env")
_SUBMITS = inspect.signature(submit).parameters
_PLACEMENT_FLAGS = {
    flag: option
    for option in OPTIONS
    for flag in _SUBMITS
    if option in (flag, f"{flag}s") and option not in ("via", "skip_checks", "after", "patience")
}
"""The scheduler's option for each flag. It is in the plural where the flag may be repeated."""


def _with_flags_of_submit(command: Callable[..., None]) -> Callable[..., None]:
    """Put `submit`'s own definitions in the place of the command's `**flags`."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = [_SUBMITS[flag] for flag in _SUBMITS if flag in (*_POD_FLAGS, *_PLACEMENT_FLAGS)]
    vars(command)["__signature__"] = inspect.Signature([*own, *shared])
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return command


@app.command()
@_with_flags_of_submit
def drill(
    nodes: Annotated[int, typer.Option(min=1, max=MOST_NODES, help="Pods, or with --local launchers.")] = 2,
    gpus: Annotated[int, typer.Option(min=0, max=64, help="GPUs in each.")] = 0,
    local: Annotated[bool, typer.Option("--local", help="Drill on this machine, with no cluster.")] = False,
    out: Annotated[
        str | None, typer.Option(metavar="PREFIX", help="Where it makes its folder; by default <bucket>/runs.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds that one check may wait.")] = 600,
    as_json: AsJson = False,
    image: Annotated[str | None, typer.Option(help="Any of genk8s's; by default the platform's base image.")] = None,
    **flags: Any,
) -> None:
    """Check the nodes, and prove that lost pods, resizes and a suspension change no bit of a model.

    It needs no data, and removes all that it makes. Exits 1 if a check fails.
    """
    from genk8s.drill.conduct import conduct
    from genk8s.drill.plan import Plan
    from genk8s.drill.site import Site

    plan = Plan(nodes, gpus, timeout)
    site: Site
    if local:
        from genk8s.drill.local import LocalSite

        if given := [flag for flag, value in ({"image": image} | flags).items() if value != _SUBMITS[flag].default]:
            raise UserError(f"--{given[0].replace('_', '-')} is for a cluster. Leave out either that or --local.")
        needs_training_extra()
        site = LocalSite(plan, out)
    else:
        from genk8s.drill.cluster import ClusterSite

        options = {option: flags[flag] for flag, option in _PLACEMENT_FLAGS.items()}
        options["pod_patch"] = options["pod_patch"] and str(options["pod_patch"])
        site = ClusterSite(plan, out, {"image": image} | {flag: flags[flag] for flag in _POD_FLAGS}, options)
    report = conduct(site)
    print_result(as_json, report.as_json(), report.as_table())
    raise typer.Exit(0 if report.has_passed else 128 + signal.SIGINT if report.is_interrupted else 1)
