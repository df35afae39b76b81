"""A task that has only one of two hooks that belong together is told which one it lacks."""

from pathlib import Path

import pytest

from genk8s_trainers.errors import UserError
from tests.support import painter
from tests.support.programs import invoke
from tests.support.training import train

HALF = """
class Half(Painter):
    draw_pictures = Task.draw_pictures

PainterConfig.check_companion = lambda self, other, name: None
"""


def test_the_missing_hook_and_the_way_round_it_are_named(tmp_path):
    (tmp_path / "half.py").write_text(Path(painter.__file__).read_text() + HALF)
    run, family, images = tmp_path / "run", f"{tmp_path}/half.py:Half", painter.write_images(tmp_path / "images", 40)
    train(run, "train.steps=1", f"data.path={images}", "data.held_out=0.3", family=family)

    with pytest.raises(UserError, match=r"Half has .* no `draw_pictures`.*eval\.count=0"):
        invoke("eval", run, "--family", family)
    assert "held-out samples" in invoke("eval", run, "--family", family, "eval.count=0").stdout
    with pytest.raises(UserError, match=r"Half has no `sample_with`.*--with"):
        invoke("sample", run, "--family", family, "--with", run, "--out", tmp_path / "samples")
