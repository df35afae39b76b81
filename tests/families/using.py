"""The commands, inside the test's own process."""

import io
import json
import logging
from unittest import mock

import numpy as np
import torch
from PIL import Image
from typer.testing import CliRunner

from genk8s.main import app
from genk8s_trainers.data import PreparedData
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.runs import Run


def command(name, *arguments):
    """Its JSON. A `UserError` is raised."""
    # A command sets logging up for the rest of its process.
    with mock.patch.multiple(logging.getLogger("genk8s_trainers"), handlers=[], propagate=True, level=logging.NOTSET):
        result = CliRunner().invoke(app, [name, "--json", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def prepare(source, out, *overrides):
    command("prepare", "randar", source, "--out", out, "--preset", "tiny", "data.held_out=0", *overrides)
    return PreparedData(str(out))


def samples(run, *overrides, indices=range(4)):
    """By file name, as arrays."""
    trained = load_trained(Run(str(run)), None, overrides)
    torch.manual_seed(0)
    with torch.no_grad():
        files = {name: io.BytesIO(content) for name, content in trained.task.sample_part(trained.model, indices)}
    return {
        name: np.load(file) if name.endswith("npz") else np.asarray(Image.open(file)) for name, file in files.items()
    }
