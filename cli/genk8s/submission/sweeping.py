"""`genk8s submit sweep`: one plain Job, whose pods claim trials from the store."""

import dataclasses
import json
from collections.abc import Sequence

from genk8s.submission.flags import Flags
from genk8s.submission.job_spec import METRICS_PORT, JobSpec
from genk8s.submission.settings import fit_to_devices
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import MAIN_PRESET, find_family
from genk8s_trainers.sweeps.request import Request, Search


def sweep_spec(words: Sequence[str], flags: Flags, search: Search) -> JobSpec:
    """`words` are the arguments after `sweep`."""
    if not words:
        raise UserError("Write it as: genk8s submit sweep FAMILY --vary KEY=A,B,C --metric NAME")
    spec = flags.to_spec(words[0], words[1:], "sweep")
    # A sweep gets on with any number of pods.
    spec = dataclasses.replace(spec, search=dataclasses.asdict(search), min_nodes=1)
    request = request_of(spec).with_file(flags.config_file)
    _, configs = request.define(None, spec.out)
    for config in configs:
        config.train.cut_for(spec.procs)
        config.check_world_size(spec.procs)
        fit_to_devices(config, spec)
    # The scheduler takes the container's metrics port from this override.
    port = [f"metrics.port={json.dumps(configs[0].metrics.port)}"] * (configs[0].metrics.port != METRICS_PORT)
    return dataclasses.replace(spec, overrides=list(dict.fromkeys([*request.overrides, *port])))


def request_of(spec: JobSpec, bucket: str | None = None) -> Request:
    family, search = find_family(spec.local_family), Search(**spec.search)
    return Request(family, spec.preset or None, spec.overrides, search, MAIN_PRESET, bucket)
