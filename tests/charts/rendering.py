"""Rendering the charts with the real Helm."""

import subprocess

import yaml

from tests.support.programs import ROOT, program

ANYWHERE = ("--set", "image=a/b:1,out=s3://bucket/run")


def helm_template(chart, *flags, values="", name="r"):
    command = [program("helm"), "template", name, ROOT / "charts" / chart, "--namespace", "ml", "--values", "-", *flags]
    return subprocess.run(command, input=values, capture_output=True, text=True)


def render(chart, *flags, values=""):
    result = helm_template(chart, *flags, values=values)
    assert result.returncode == 0, result.stderr
    return by_name(yaml.load_all(result.stdout, yaml.CSafeLoader))


def by_name(documents):
    objects = [item for document in documents if document for item in document.get("items", [document])]
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}
