import pytest

from tests.support.painter import PAINTER, write_images
from tests.support.training import train


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    """A trained run that also keeps its first step. Tests may add evaluations to it, but nothing else."""
    folder = tmp_path_factory.mktemp("painted")
    source = write_images(folder / "pictures", 100)
    train(folder / "run", f"data.path={source}", "data.held_out=0.2", "checkpoint.keep_steps=1", family=PAINTER)
    return folder / "run"
