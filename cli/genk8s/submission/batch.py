"""`genk8s submit prepare`, `submit sample` and `submit eval`: jobs whose pods share their work through the store."""

import dataclasses
from collections.abc import Callable, Sequence

from genk8s.submission import flag_parsing, settings
from genk8s.submission.earlier_jobs import Promise, promised
from genk8s.submission.flags import Flags
from genk8s.submission.job_spec import JobSpec
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.config.merge import parse_overrides
from genk8s_trainers.config.values import NULLS
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family, find_stored_family
from genk8s_trainers.inference.sample_input import FLAGS, check_takes, flag_overrides
from genk8s_trainers.inputs import sources_and_overrides
from genk8s_trainers.runs import Run
from genk8s_trainers.store import StoreError, is_remote
from genk8s_trainers.sweeps.request import Search

USAGES = {"prepare": "FAMILY SOURCE", "sample": "RUN", "eval": "RUN", "sweep": "FAMILY"}
_OWN_FLAGS = {
    "train": ("preset", "config", "out"),
    "prepare": ("preset", "config", "out"),
    "sweep": ("preset", "config", "out", *(field.name for field in dataclasses.fields(Search))),
    "sample": ("out", "count", "input", "prompt", "step", "family", "with"),
    "eval": ("step", "family"),
}


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    """The flags that `submit sample` and `submit eval` share with the local commands of those names."""

    count: int | None
    input: str | None
    step: WantedStep
    family: str | None
    companions: list[str] | None = None
    prompt: list[str] | None = None


def refuse_other_flags(task: str, flags: Flags, model: ModelFlags, search: Search) -> None:
    given = {"preset": flags.preset, "config": flags.config, "out": flags.out} | dataclasses.asdict(model)
    given["with"] = given.pop("companions")
    given |= {name: value or None for name, value in dataclasses.asdict(search).items()} | {"maximize": search.maximize}
    for name, value in given.items():
        if value is not None and name not in _OWN_FLAGS[task]:
            raise UserError(f"--{name} means nothing to a job that is to {task}. Leave it out.")


def batch_spec(
    task: str,
    words: Sequence[str],
    flags: Flags,
    model: ModelFlags,
    find: Callable[[str], str],
    promises: Sequence[Promise] = (),
) -> JobSpec:
    """`words` are the arguments after the task's name, and `find` gives the run that a job's name stands for."""
    count = len(USAGES[task].split())
    if len(words) < count:
        raise UserError(f"Write it as: genk8s submit {task} {USAGES[task]} [KEY=VALUE]...")
    if task == "prepare":
        more, overrides = sources_and_overrides(words[2:])
        source, *more = map(flag_parsing.location, (words[1], *more))
        spec = dataclasses.replace(flags.to_spec(words[0], overrides, task), source=source, more_sources=more)
        spec = settings.with_checked_settings(spec, flags.config_file)
        # The data set's name gives the default location, where a training job with this preset will look.
        name = settings.resolve(spec, None).data.name
        if not (spec.out or name):
            raise UserError("Say where the data go, with --out s3://bucket/data/NAME.")
        return dataclasses.replace(spec, data_name=name or "")

    run = flag_parsing.location(find(words[0])).rstrip("/")
    overrides = [*words[1:], *flag_overrides(model.input, model.prompt)]
    given = parse_overrides(overrides)
    spec = flags.to_spec(model.family or _family_of(run, promises), overrides, task)
    family = find_family(spec.local_family)
    for name in FLAGS:
        if given.get(f"sample.{name}") not in NULLS:
            check_takes(family, name)
    if task == "sample" and not family.can_sample:
        raise family.load_task().no_sampler()
    out = spec.out or (f"{run}/samples/{spec.name}" if task == "sample" else run)
    others = [flag_parsing.location(find(other)).rstrip("/") for other in model.companions or ()]
    return dataclasses.replace(spec, source=run, companions=others, step=model.step, count=model.count, out=out)


def _family_of(run: str, promises: Sequence[Promise]) -> str:
    """Read the run's family from its store, because the family decides which image the pods use."""
    if promise := promised(promises, run):
        if promise.task == "sweep" and run == promise.location:
            raise UserError(f"{run} is a sweep. Give one of its trials, as in {run}/trials/000.")
        return find_stored_family(promise.family).reference
    if not is_remote(run):
        raise UserError(f"The pods cannot see this machine's {run}. Give an s3:// URL; for a --volume, add --family.")
    try:
        return find_stored_family(Run(run).family).reference
    except StoreError as error:
        raise type(error)(f"{error}\nIf only the pods reach the run, name its family with --family.") from None
