"""The commands that submit jobs to a cluster, and that check a cluster for it."""

import dataclasses
import functools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import yaml

from genk8s.cluster.client import Cluster
from genk8s.cluster.lookup import find_run
from genk8s.commands import sweeps
from genk8s.commands.options import (
    AsJson,
    ConfigFile,
    FamilyOrScript,
    KubeContext,
    Namespace,
    Overrides,
    Step,
    WithArgs,
    print_json,
)
from genk8s.operate.follow import follow_job
from genk8s.submission.checks.finding import Level
from genk8s.submission.job_spec import GRACE_SECONDS
from genk8s.submission.placement import OPTIONS
from genk8s.terminal.run_summary import note, printable
from genk8s_trainers.config.schema import MAX_SAMPLES
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.sweeps.request import Search
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.logging import print_verbatim

if TYPE_CHECKING:
    from genk8s.submission.scheduler import Submission

app = typer.Typer()

_CHARTS = ("genk8s", "genk8s-job")


def _placing(option: str, *flags: str, metavar: str | None = None) -> Any:
    """A flag that is also an option of the TorchX scheduler."""
    return typer.Option(*flags, metavar=metavar, help=OPTIONS[option][1])


@app.command(cls=WithArgs)
def submit(
    ctx: typer.Context,
    family: FamilyOrScript,
    overrides: Overrides = None,
    nodes: Annotated[str, typer.Option(metavar="N|MIN:MAX", help="Pods. An elastic job trains from MIN on.")] = "1",
    gpus: Annotated[int, typer.Option(help="GPUs in each pod.")] = 0,
    procs: Annotated[int | None, typer.Option(help="Processes in each pod; by default one a GPU, or one.")] = None,
    preset: Annotated[str | None, typer.Option(help="For a new run; by default the main one.")] = None,
    config_file: ConfigFile = None,
    name: Annotated[str | None, typer.Option(help="The job's name; by default FAMILY and a random ending.")] = None,
    image: Annotated[str | None, typer.Option(help="By default the platform's image of the family.")] = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="By default <bucket>/runs/<name>.")] = None,
    code: Annotated[str | None, typer.Option(metavar="DIR", help="Upload this folder of your own code.")] = None,
    requirements: Annotated[str | None, typer.Option(metavar="FILE", help="Packages that pods install.")] = None,
    count: Annotated[int | None, typer.Option(min=1, max=MAX_SAMPLES, help="For sample: samples to draw.")] = None,
    source: Annotated[str | None, typer.Option("--input", help="For sample: what to start from.")] = None,
    prompts: Annotated[
        list[str] | None, typer.Option("--prompt", metavar="TEXT", help="For sample: what to draw; may be repeated.")
    ] = None,
    companions: Annotated[
        list[str] | None, typer.Option("--with", metavar="RUN", help="For sample: another run to compose with.")
    ] = None,
    step: Step = None,
    run_family: Annotated[str | None, typer.Option("--family", help="For sample and eval: the run's family.")] = None,
    vary: sweeps.Vary = None,
    metric: sweeps.Metric = None,
    maximize: sweeps.Maximize = None,
    trials: sweeps.Trials = None,
    seed: sweeps.Seed = 0,
    halving: sweeps.Halving = False,
    rungs: sweeps.Rungs = None,
    kind: Annotated[str | None, _placing("kind")] = None,
    via: Annotated[str, _placing("via")] = "torchx",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the objects as YAML, and create nothing.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print the log until the job ends.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    cpu: Annotated[str | None, typer.Option(help="Cores that each pod reserves, such as 16 or 500m.")] = None,
    memory: Annotated[str | None, typer.Option(help="Memory of each pod, reserved and capped, such as 64Gi.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An environment variable.")] = None,
    volume: Annotated[list[str] | None, typer.Option(metavar="CLAIM:/PATH[:ro]", help="A claim to mount.")] = None,
    grace: Annotated[int, typer.Option(help="Seconds that a pod gets to save before it is killed.")] = GRACE_SECONDS,
    secret: Annotated[list[str] | None, _placing("secrets")] = None,
    service_account: Annotated[str | None, _placing("service_account")] = None,
    pull_secret: Annotated[list[str] | None, _placing("pull_secrets")] = None,
    node_selector: Annotated[list[str] | None, _placing("node_selector", metavar="LABEL=VALUE")] = None,
    toleration: Annotated[list[str] | None, _placing("tolerations", metavar="KEY[=VALUE][:EFFECT]")] = None,
    spot: Annotated[bool, _placing("spot", "--spot")] = False,
    queue: Annotated[str | None, _placing("queue")] = None,
    after: Annotated[list[str] | None, _placing("after", metavar="JOB")] = None,
    patience: Annotated[int | None, _placing("patience", metavar="SECONDS")] = None,
    priority: Annotated[str | None, _placing("priority")] = None,
    resource: Annotated[list[str] | None, _placing("resources", metavar="NAME=AMOUNT")] = None,
    ipc_lock: Annotated[bool, _placing("ipc_lock", "--ipc-lock")] = False,
    no_rdma: Annotated[bool, _placing("no_rdma", "--no-rdma")] = False,
    pod_patch: Annotated[Path | None, _placing("pod_patch", metavar="FILE")] = None,
    skip_checks: Annotated[bool, _placing("skip_checks", "--skip-checks")] = False,
) -> None:
    """Train on the cluster. A flag that names one variable, volume, Secret, label or taint may be repeated.

    \b
    Other work is split over the pods of a job in the same way:
      genk8s submit prepare FAMILY SOURCE... [--out DATA]
      genk8s submit sample RUN [--with RUN2] [--count N] [--out DIR]
      genk8s submit eval RUN
      genk8s submit sweep FAMILY --vary KEY=A,B,C --metric NAME
    """
    from genk8s.submission import batch, earlier_jobs, settings, sweeping
    from genk8s.submission.app import to_app
    from genk8s.submission.flags import Flags
    from genk8s.submission.gist import counting_gist
    from genk8s.submission.scheduler import Genk8sScheduler

    config = str(config_file) if config_file else None
    flags = Flags(
        preset, config, nodes, gpus, procs, name, image, out, cpu, memory, env, volume, grace, code, requirements
    )
    task = family if family in batch.USAGES else "train"
    model = batch.ModelFlags(count, source, step, run_family, companions, prompts or None)
    search = Search(vary or [], metric or "", maximize, trials, seed, halving, rungs)
    batch.refuse_other_flags(task, flags, model, search)
    if task == "train":
        described = to_app(spec := settings.training_spec(flags, family, overrides or (), ctx.meta["args"]))
    elif task == "sweep":
        described = to_app(sweeping.sweep_spec([*(overrides or ()), *ctx.meta["args"]], flags, search))
    else:
        find = functools.partial(find_run, namespace=namespace, context=context)
        promises = earlier_jobs.promises_before(after, namespace, context)
        described = to_app(
            batch.batch_spec(task, [*(overrides or ()), *ctx.meta["args"]], flags, model, find, promises)
        )
    options = {
        "namespace": namespace,
        "context": context,
        "kind": kind,
        "via": via,
        "secrets": secret,
        "service_account": service_account,
        "pull_secrets": pull_secret,
        "node_selector": node_selector,
        "tolerations": toleration,
        "spot": spot,
        "queue": queue,
        "after": after,
        "patience": patience,
        "priority": priority,
        "resources": resource,
        "ipc_lock": ipc_lock,
        "no_rdma": no_rdma,
        "pod_patch": str(pod_patch) if pod_patch else None,
        "skip_checks": skip_checks,
    }
    scheduler = Genk8sScheduler("genk8s")
    show_gist = ctx.with_resource(counting_gist(spec if task == "train" and not dry_run else None))
    planned = scheduler.submit_dryrun(described, options)
    if dry_run:
        shown = str(planned)
        if missed := planned.request.missed_defaults:
            note(f"shown without the namespace's defaults. {missed}")
        if code:
            note("a dry run uploads no code, so these objects would not find it.")
        if requirements:
            note("a dry run does not resolve --requirements, so these objects would not install them.")
        print_verbatim(shown)
        return
    scheduler.schedule(planned)
    print(_describe(planned.request, namespace, context), flush=True)
    show_gist()
    if follow:
        follow_job(Cluster(namespace, context), planned.request.job.name)


@app.command()
def upload(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A script, or FILE.py:Name.")],
    code: Annotated[str, typer.Option(metavar="DIR", help="The folder to upload, which holds it.")],
    out: Annotated[str, typer.Option(metavar="RUN", help="The job's run: an s3:// URL.")],
    requirements: Annotated[str | None, typer.Option(metavar="FILE", help="Packages that pods install.")] = None,
    image: Annotated[str | None, typer.Option(help="The job's image, if it is not the platform's.")] = None,
) -> None:
    """Store your code in a run as `submit` would, and print the values with which the job chart runs it."""
    from genk8s.submission.defaults import Defaults
    from genk8s.submission.flags import Flags
    from genk8s.submission.uploads import gather_uploads

    flags = Flags(None, None, "1", 0, None, None, image, out, None, None, None, None, GRACE_SECONDS, code, requirements)
    # Only the kind of the platform's image matters here, and not its registry.
    platform = Defaults(image_registry="platform")
    spec = flags.to_spec(file, ()).completed(platform, None)
    uploads = gather_uploads(spec, platform, checks_imports=True)
    uploads.store(spec)
    spec = dataclasses.replace(spec, lock_key=uploads.lock.key if uploads.lock else "")
    values = {"family": not spec.is_script and spec.family, "file": spec.family_file, "image": image, "out": spec.out}
    values |= {"code": spec.code_url, "requirements": spec.lock_url}
    print_verbatim(yaml.safe_dump({name: value for name, value in values.items() if value}, sort_keys=False))


@app.command()
def doctor(
    kind: Annotated[str | None, _placing("kind")] = None,
    gpus: Annotated[int, typer.Option(min=0, help="GPUs of the pod that should fit a node.")] = 1,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Check that jobs can run in this namespace, and say how to fix what is wrong. Exits 2 if a check fails."""
    from genk8s.submission.checks.doctor import examine_cluster

    findings = []
    for finding in examine_cluster(namespace, context, kind, gpus):
        findings.append(finding)
        if not as_json:
            print(printable(f"{finding.level:<9}{finding.check:<17}{finding.message}"), flush=True)
    if as_json:
        print_json([dataclasses.asdict(finding) for finding in findings])
    if any(finding.level == Level.FAILED for finding in findings):
        raise typer.Exit(UserError.exit_code)


@app.command()
def chart(name: Annotated[str, typer.Argument(help="genk8s (the platform) or genk8s-job.")] = "genk8s") -> None:
    """Print the folder of a Helm chart of this version, as in: helm install genk8s "$(genk8s chart)"."""
    from genk8s.submission.helm import chart_folder

    if name not in _CHARTS:
        raise unknown("chart", name, _CHARTS)
    print(chart_folder(name))


def _describe(submission: "Submission", namespace: str | None, context: str | None) -> str:
    job, spec = submission.job, submission.job.spec
    assert spec is not None
    where = [*(["--namespace", namespace] if namespace else []), *(["--context", context] if context else [])]
    named = shlex.join([job.name, *where])
    made = ", ".join(f"{manifest['kind']} {manifest['metadata']['name']}" for manifest in submission.objects)
    nodes = f"{spec.min_nodes} to {spec.max_nodes}" if spec.min_nodes < spec.max_nodes else spec.max_nodes
    awaited = ", ".join(entry.partition("/")[0] for entry in job.placement.after)
    return (
        f"Submitted {job.name} to namespace {job.namespace}{awaited and f', to start after {awaited}'}.\n"
        f"  pods:     {nodes}, with {counted(spec.gpus, 'GPU') if spec.gpus else 'no GPU'} each\n"
        f"  image:    {spec.image}\n"
        f"  {'run:' if spec.trains else 'results:':<10}{spec.out}\n"
        f"  objects:  {made}\n"
        "Follow it with:\n"
        f"  genk8s status {named} --watch\n"
        f"  genk8s logs {named} --follow"
    )
