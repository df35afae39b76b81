"""Jobs rendered without a cluster."""

import dataclasses
import re
from unittest import mock

from genk8s.submission import earlier_jobs, scheduler
from genk8s.submission.component import train
from genk8s.submission.defaults import Defaults
from genk8s.submission.manifests import worker_template
from genk8s.submission.placement import OPTIONS

ANYWHERE = ["--image", "registry.example.com/genk8s-randar:1", "--out", "s3://bucket/runs/a"]
PLATFORM = Defaults(
    bucket="s3://team/ml",
    endpoint="https://s3.example.com",
    region="eu-north-1",
    image_registry="registry.example.com/team",
    image_tag="20260101",
    secret="s3",
    service_account="genk8s",
)
SUPERVISED = dataclasses.replace(PLATFORM, supervisor_account="genk8s-supervisor")


def plan(*overrides, defaults=PLATFORM, **given):
    """What the scheduler would create in a namespace with these defaults. `given` holds arguments and options."""
    options = {name: given.pop(name) for name in list(given) if name in OPTIONS}
    app = train(*overrides, **{"family": "randar", "name": "r"} | given)
    return plan_app(app, defaults, **options)


def plan_app(app, defaults=PLATFORM, **options):
    with (
        mock.patch.object(scheduler, "Cluster", return_value=mock.Mock(namespace="ml")),
        mock.patch.object(Defaults, "read", return_value=defaults),
        mock.patch("genk8s.submission.defaults.has_quota", return_value=True),
        mock.patch.object(earlier_jobs, "pin", lambda _, after: after),
    ):
        return scheduler.Genk8sScheduler("test").submit_dryrun(app, options).request


def pod_of(submission):
    return worker_template(submission.objects)["spec"]


def container_of(submission):
    return pod_of(submission)["containers"][0]


def as_the_kubelet_passes(text, variables=(("HOME", "/expanded"),)):
    """Kubernetes' rule for args and env: $$ is $, and $(NAME) is that variable if there is one."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: dict(variables).get(found[1], found[0]) if found[1] else "$", text)
