import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from genk8s_trainers.runs import Run
from genk8s_trainers.runs.journal import Journal, read_lines
from genk8s_trainers.store import MissingKeyError, StoreAccessError, StoreError, open_store
from genk8s_trainers.store.s3 import PART_BYTES
from tests.support.proxy import RESET, refusal
from tests.support.training import train


def test_both_stores_behave_alike(location):
    store = open_store(location)
    assert (store.sizes(), store.children(), store.read_json("a.json")) == ({}, [], None)
    store.write("a/b c/é+%.bin", b"0123456789")
    store.write("a/empty", b"")
    store.write("ab", memoryview(b"x"))
    assert store.sizes("a/") == {"a/b c/é+%.bin": 10, "a/empty": 0}
    assert (store.children(), store.children("a/")) == (["a", "ab"], ["b c", "empty"])
    assert [store.read_range("a/b c/é+%.bin", start, 4) for start in (2, 8, 12)] == [b"2345", b"89", b""]
    store.delete(["ab", "never"])
    with pytest.raises(MissingKeyError):
        store.read("ab")


def test_one_of_many_creators_wins(location):
    store = open_store(location)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.create("key", b"%d" % number), range(8)))
    assert [b"%d" % number for number, has_won in enumerate(won) if has_won] == [store.read("key")]


def test_a_creator_has_lost_even_if_the_winner_deletes_the_key_at_once(location, monkeypatch):
    store, winner = open_store(location), open_store(location)
    assert winner.create("claims/key", b"first")

    def read_too_late(key):
        winner.delete([key])
        return winner.read(key)

    monkeypatch.setattr(store, "read", read_too_late)
    assert not store.create("claims/key", b"second")


@pytest.mark.parametrize("step", ["mkdir", "unlink"])
def test_a_write_outlasts_a_peer_that_empties_its_folder(tmp_path, monkeypatch, step):
    store, original = open_store(str(tmp_path)), getattr(Path, step)

    def then_the_peer_deletes(path, **options):
        original(path, **options)
        monkeypatch.setattr(Path, step, original)
        store.delete(["claims/key"])
        assert not (tmp_path / "claims").exists()

    monkeypatch.setattr(Path, step, then_the_peer_deletes)
    assert store.create("claims/key", b"x")
    assert store.sizes() == ({"claims/key": 1} if step == "mkdir" else {})


def test_a_large_object_survives_the_loss_of_each_first_answer(proxy, bucket):
    answered = set()

    def lose_first_answer(exchange):
        if (exchange.method, exchange.path) in answered:
            return None
        answered.add((exchange.method, exchange.path))
        exchange.forward()
        return RESET

    proxy.rule = lose_first_answer
    store, content = open_store(bucket, 30), os.urandom(PART_BYTES + 5)
    store.write("large", content)
    assert store.read("large") == content
    assert proxy.faults >= 5


def test_a_store_error_is_never_read_as_no_checkpoint(proxy, bucket):
    train(bucket, "train.stop_at=3")
    for marker in ("prefix=checkpoints", "manifest.json", "model-"):
        proxy.rule = lambda exchange, marker=marker: refusal(500, "InternalError") if marker in exchange.path else None
        with pytest.raises(StoreError):
            train(bucket, "checkpoint.retry_seconds=0")
    proxy.rule = lambda exchange: None
    assert [manifest.step for manifest in Run(bucket).checkpoints.good()] == [3]


def test_the_upload_of_a_failed_save_is_aborted_once_the_store_is_back(proxy, bucket, minio):
    def fail_first_save(exchange):
        is_back = any("/0000000002-" in path for _, path in proxy.seen)
        return refusal(503, "SlowDown") if "uploadId=" in exchange.path and not is_back else None

    proxy.rule = fail_first_save
    out = f"{bucket}/failed-save"
    train(out, "ballast_mib=33", "train.steps=2", "checkpoint.keep_steps=1", "checkpoint.retry_seconds=0")
    assert [manifest.step for manifest in Run(out).checkpoints.good()] == [2]
    assert minio.unfinished_uploads(out) == []


def test_refused_credentials_are_named_but_not_quoted(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(StoreAccessError, match="refused the credentials") as caught:
        open_store(bucket).read("key")
    assert "a-wrong-secret" not in str(caught.value)


def test_a_journal_keeps_every_line_in_order(tmp_path):
    store = open_store(str(tmp_path))
    journal = Journal(store, "log-", ".txt")
    for number in range(2500):
        journal.append(str(number))
        if number % 700 == 0:
            journal.flush()
    journal.flush()
    assert read_lines(store, list(store.sizes())) == [str(number) for number in range(2500)]


def test_credentials_that_expire_again_when_refreshed_are_explained(bucket, monkeypatch, tmp_path):
    stale = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": "2020-01-01T00:00:00Z"}
    (tmp_path / "stale.json").write_text(json.dumps(stale))
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path / 'stale.json'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreAccessError, match="ExpiredToken"):
        open_store(bucket).read("key")
