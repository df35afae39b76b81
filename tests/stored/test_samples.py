"""Each version of the samples ledger must stay readable. Add fixtures; never change one."""

import shutil
from pathlib import Path

import pytest

from genk8s_trainers.data import Source
from genk8s_trainers.store import open_store
from tests.store.test_ledger import draw, files_in


@pytest.mark.parametrize("fixture", ["samples-v1", "samples-v2"])
def test_stored_samples_are_no_data_and_are_replaced(tmp_path, fixture):
    store = open_store(str(shutil.copytree(Path(__file__).parent / fixture, tmp_path / "out")))
    assert len(files_in(store)) > 2
    assert [file.name for file in Source(store.url).files({".txt"})] == ["mine.txt"]
    draw(store, {"a.txt": b"new"})
    assert files_in(store) == {"a.txt": b"new", "mine.txt": b"mine\n"}
