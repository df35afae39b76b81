"""Where S3 servers differ: conditional writes, checksums, throttling and credentials."""

import base64
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.validate import validate_parameters

from genk8s.submission.probe import probe
from genk8s_trainers.runs import Run
from genk8s_trainers.store import StoreAccessError, StoreError, open_store, s3
from tests.support import gcs
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.programs import ROOT
from tests.support.proxy import refusal
from tests.support.training import train


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * 2**20)
    return os.urandom(s3.PART_BYTES + 5)


@pytest.fixture
def google(proxy, minio, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", gcs.ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", gcs.SECRET_KEY)
    proxy.rule = gcs.as_gcs(minio)
    return bucket


@pytest.fixture
def careless(google, monkeypatch):
    """A server that ignores If-None-Match, as GCS does."""
    monkeypatch.setattr("genk8s_trainers.store.session.translate_condition", lambda *_, **__: None)
    return google


def test_on_gcs_one_of_many_creators_wins_and_the_rest_works_as_on_s3(google, small_parts):
    store, key = open_store(google), "a b/é+%~=.json"
    probe(store)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.create(key, b"%d" % number), range(8)))
    assert [b"%d" % number for number, has_won in enumerate(won) if has_won] == [store.read(key)]
    store.write("large", small_parts)
    assert store.read_range("large", len(small_parts) - 2, 9) == small_parts[-2:]
    store.delete(["never", key])
    assert store.sizes() == {"large": len(small_parts)}


def test_on_gcs_a_run_trains_and_resumes(google):
    train(google, "train.stop_at=2")
    train(google, "train.stop_at=4")
    assert (Run(google).attempt_numbers(), Run(google).checkpoints.newest().step) == ([1, 2], 4)


def test_a_server_that_ignores_the_condition_is_refused_before_anything_is_overwritten(careless):
    store = open_store(careless)
    store.write("taken", b"first")
    assert not store.create("taken", b"second")
    for key in ("new", "another"):
        with pytest.raises(StoreAccessError, match="ignores conditional writes"):
            store.create(key, b"")
    with pytest.raises(StoreAccessError, match="ignores conditional writes"):
        probe(store)
    assert store.sizes() == {"taken": 5, "new": 0, "another": 0}


def test_a_pod_does_not_train_on_such_a_server(proxy, minio, bucket, new_job):
    def forget_the_condition(exchange):
        if "If-None-Match" not in exchange.headers:
            return None
        name, key = exchange.path[1:].split("/", 1)
        minio.client().put_object(Bucket=name, Key=key, Body=exchange.body)
        return 200, [], b""

    proxy.rule = forget_the_condition
    job = new_job(f"{bucket}/run")
    job.add_node()
    assert job.nodes[0].exit_code() == 2
    assert "ignores conditional writes" in job.nodes[0].output
    assert Run(f"{bucket}/run").attempt_numbers() == []


def test_the_condition_is_checked_once_and_a_key_deleted_meanwhile_is_no_alarm(proxy, minio, bucket):
    def delete_after_the_first_write(exchange):
        if exchange.method == "PUT" and len(proxy.seen) == 2:
            exchange.forward()
            minio.client().delete_object(Bucket=bucket.removeprefix("s3://"), Key="a")

    proxy.rule = delete_after_the_first_write
    assert open_store(bucket).create("a", b"a")
    proxy.seen.clear()
    assert open_store(f"{bucket}/other").create("b", b"b")
    assert [method for method, _ in proxy.seen] == ["PUT"]


def test_an_upload_that_is_damaged_on_its_way_is_sent_again(proxy, bucket, small_parts):
    damaged = set()

    def flip_a_bit_once(exchange):
        if exchange.method == "PUT" and exchange.path not in damaged:
            damaged.add(exchange.path)
            exchange.body = bytes([exchange.body[0] ^ 1]) + exchange.body[1:]

    proxy.rule = flip_a_bit_once
    store = open_store(bucket, 30)
    store.write("small", b"abc")
    store.write("large", small_parts)
    assert store.create("created", b"abc")
    assert [store.read(key) for key in ("small", "large", "created")] == [b"abc", small_parts, b"abc"]
    assert len(damaged) == 4


def test_a_server_that_takes_no_checksum_gets_none(proxy, bucket):
    sums = []

    def refuse_checksums(exchange):
        sums.append(exchange.headers.get("Content-MD5"))
        return refusal(501, "NotImplemented") if sums[-1] else None

    proxy.rule, store = refuse_checksums, open_store(bucket, 0)
    store.write("a", b"a")
    store.write("b", b"b")
    assert sums == [base64.b64encode(hashlib.md5(b"a").digest()).decode(), None, None]


@pytest.mark.parametrize("code", ["ThrottlingException", "KMS.ThrottlingException", "RequestLimitExceeded"])
def test_throttling_is_retried_although_it_is_a_400(proxy, bucket, code):
    proxy.rule = lambda exchange: refusal(400, code) if len(proxy.seen) == 1 else None
    open_store(bucket, 30).write("a", b"a")
    assert len(proxy.seen) == 2


def test_a_key_that_kms_refuses_is_named_and_not_retried(proxy, bucket):
    proxy.rule = lambda exchange: refusal(400, "KMS.DisabledException")
    with pytest.raises(StoreError, match="KMS key"):
        open_store(bucket, 30).write("a", b"a")
    assert len(proxy.seen) == 1


def test_credentials_are_fetched_once_and_again_when_they_have_been_replaced(bucket, monkeypatch, tmp_path):
    def issue(secret):
        keys = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": secret}
        (tmp_path / "keys").write_text(json.dumps(keys))

    (tmp_path / "config").write_text("[default]\ncredential_process = sh -c 'echo >>calls; cat keys'\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    issue("replaced-before-its-first-use")
    open_store(bucket)._connect()
    issue(SECRET_KEY)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: open_store(f"{bucket}/{number}", 0).sizes(), range(8))) == [{}] * 8
    assert (tmp_path / "calls").read_text() == "\n" * 2


def test_the_endpoint_may_be_given_for_s3_alone(bucket, minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", minio.endpoint)
    assert open_store(bucket).sizes() == {}
    with pytest.raises(StoreAccessError, match="check AWS_ENDPOINT_URL_S3"):
        open_store("s3://missing").sizes()


def test_the_lifecycle_file_fits_aws_model_and_expires_only_old_versions_of_runs(minio):
    rules = json.loads((ROOT / "k8s/prerequisites/bucket-lifecycle.json").read_text())
    model = minio.client().meta.service_model.operation_model("PutBucketLifecycleConfiguration")
    validate_parameters({"Bucket": "b", "LifecycleConfiguration": rules}, model.input_shape)
    [versions] = [rule for rule in rules["Rules"] if "NoncurrentVersionExpiration" in rule or "Expiration" in rule]
    assert (versions["Filter"], versions["Expiration"]) == ({"Prefix": "runs/"}, {"ExpiredObjectDeleteMarker": True})
