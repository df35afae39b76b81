"""A new draw replaces the whole of the earlier one, and no file of the user's."""

import json
import tempfile
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genk8s_trainers.errors import UserError
from genk8s_trainers.inference.samples import open_ledger
from genk8s_trainers.store import open_store
from genk8s_trainers.store.ledger import LEDGER, RECORDS, Ledger

NAMES = st.sampled_from(["a.png", "b.csv", "part/a.png", "part/b.partial"])
DRAWS = st.dictionaries(NAMES, st.sampled_from([b"", b"one", b"two", b"longer"]), min_size=1)


class Killed(BaseException):
    pass


def draw(store, files):
    ledger = Ledger(store)
    ledger.finish(ledger.write(files.items()))


def files_in(store):
    return {key: store.read(key) for key in store.sizes() if not key.startswith(".")}


def dying(url, changes):
    """A store whose process dies at a change, after this many."""
    store, left = open_store(url), iter(range(changes))
    write, delete = store.write, store.delete

    def change(action, *arguments):
        if next(left, None) is None:
            raise Killed
        action(*arguments)

    store.write = lambda *arguments: change(write, *arguments)
    store.delete = lambda keys: [change(delete, [key]) for key in keys]
    return store


@settings(max_examples=30)
@given(st.lists(NAMES | st.tuples(DRAWS, st.integers(0, 12)), max_size=8))
def test_whatever_happens_the_users_files_stay_and_a_finished_draw_is_alone(events):
    with tempfile.TemporaryDirectory() as folder:
        store, users = open_store(folder), {}
        for event in [*events, ({"last.png": b"last"}, 100)]:
            if isinstance(event, str):
                # As long as some samples, so that the size does not tell.
                users[event] = b"own"
                store.write(event, b"own")
                continue
            files, changes = event
            try:
                draw(dying(folder, changes), files)
            except Killed:
                assert users.items() <= files_in(store).items()
            except UserError:
                assert users.keys() & files.keys() and users.items() <= files_in(store).items()
            else:
                assert files_in(store) == files | users and not users.keys() & files.keys()
                assert not store.sizes(RECORDS)


@pytest.mark.parametrize("content", [b"", b"ONE", b"one and more"])
def test_a_changed_sample_is_the_users(location, content):
    store = open_store(location)
    draw(store, {"a": b"one", "b": b"one", "empty": b""})
    store.write("b", content)
    with pytest.raises(UserError, match="b has changed"):
        draw(store, {"a": b"two", "b": b"two"})
    assert store.read("a") == b"one"
    draw(store, {"c": b"two"})
    assert files_in(store) == {"b": content, "c": b"two"}


def test_a_process_may_redo_the_part_of_another(location):
    store = open_store(location)
    first, second = Ledger(store), Ledger(store)
    first.write([("a", b"one")])
    second.write([("a", b"two")])
    first.finish(["a"])
    draw(store, {"b": b"three"})
    assert files_in(store) == {"b": b"three"}


def test_a_folder_in_a_samples_place_is_refused(tmp_path):
    (tmp_path / "a.png").mkdir()
    with pytest.raises(UserError, match=r"a\.png"):
        draw(open_store(str(tmp_path)), {"a.png": b"one"})


@pytest.mark.parametrize(
    "ledger", ["", "[]", json.dumps({"format_version": 1, "files": ["../mine"]}), json.dumps({"format_version": 3})]
)
def test_a_damaged_or_newer_ledger_is_refused(tmp_path, ledger):
    (tmp_path / "mine").write_text("mine")
    (store := open_store(str(tmp_path / "out"))).write(LEDGER, ledger.encode())
    with pytest.raises(UserError, match=r"damaged|Upgrade"):
        draw(store, {"a": b"one"})
    assert (tmp_path / "mine").exists()


def test_a_draw_does_not_replace_its_own_input(location):
    def start_from(source):
        return open_ledger(SimpleNamespace(config=SimpleNamespace(sample=SimpleNamespace(input=source))), store)

    draw(store := open_store(location), {"a.png": b"one", "sub/b.png": b"two"})
    store.write("notes.txt", b"mine")
    for source in (location, f"{location}/a.png", f"{location}/sub/"):
        with pytest.raises(UserError, match="The input is the earlier draw"):
            start_from(source)
    store.write("mine.png", b"mine")
    for source in (location, f"{location}/mine.png", f"{location}-other"):
        assert start_from(source).store is store
