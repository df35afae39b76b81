"""What `mask` takes out, and what it must leave."""

import base64
import hashlib
import io
import json
import logging
import os
import sys
import time
import uuid
from unittest import mock
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genk8s_trainers.errors import UserError
from genk8s_trainers.secrets import FROM_SECRET, LineMasker, is_secret_variable, line_of_secret, mask, mask_values
from genk8s_trainers.utils.formatting import quoted
from genk8s_trainers.utils.logging import mask_output, print_verbatim
from tests.secrets.made_up import HUB_TOKEN, TOKENS, key_lines, opaque, private_key, url

DIGEST = hashlib.sha256(b"weights").hexdigest()
NAMES = "hf_token OPENAI_KEY PGPASSWORD db.passwd apiKey MY_CREDENTIALS X_AUTH Cookie SENTRY_DSN SMTP_PASS MYSQL_PWD"


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize("value", ["made-up-aaaaaaaa", "hunter2", "madeupword", "20261229", "/made9up"])
def test_a_credentials_name_is_enough(monkeypatch, name, value):
    assert mask(f"got '{value}'.") == f"got '{value}'."
    monkeypatch.setenv(name, value)
    assert mask(f"got '{value}'.") == "got '***'."


def test_any_variable_of_a_secret_is_masked_but_the_stores_address(monkeypatch):
    for name, value in {"GREETING": "open sesame", "AWS_REGION": "eu-north-1", "VERBOSE": "false"}.items():
        monkeypatch.setenv(FROM_SECRET + name, value)
    assert mask("open sesame, eu-north-1, false") == "***, eu-north-1, false"


def test_nearly_all_random_values_are_known_under_any_name(monkeypatch):
    assert sum(is_secret_variable("THING", opaque(32, seed)) for seed in range(1000)) > 970
    monkeypatch.setenv("THING", opaque())
    assert mask(f"a{opaque()}b") == "a***b"


@settings(max_examples=40)
@given(st.text("a1\\'\"/+ &%<\n\t\x01é\U0001f600", max_size=12))
def test_escaping_does_not_hide_a_secret(middle):
    secret = f"madeupA{middle}Bmadeup"
    forms = [secret, repr(secret), repr(secret.encode()), json.dumps(secret), json.dumps(secret, ensure_ascii=False)]
    forms += [json.dumps(repr(secret)), quote(secret), quote_plus(secret)]
    with mock.patch.dict(os.environ, MY_TOKEN=secret):
        assert not [form for form in forms if "madeup" in mask(form)]
        assert not [line for line in secret.split("\n") if "madeup" in mask(line)]
        assert mask(base64.b64encode(secret.encode()).decode()) == "***"


def test_parts_of_a_value_are_masked_by_themselves(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", url("made%2Fup"))
    monkeypatch.setenv("GCP_CREDENTIALS", json.dumps({"type": "account", "private_key": private_key()}))
    monkeypatch.setenv("A_TOKEN", "made-up-overlap")
    monkeypatch.setenv("B_TOKEN", "overlap-made-up")
    assert mask("made/up at example.test") == "*** at example.test"
    assert {mask(line) for line in key_lines()} == {"***"}
    assert mask("made-up-overlap-made-up") == "***"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        *(("saw {}.", token) for token in TOKENS),
        *((url("{}", "postgresql+psycopg"), password) for password in ("pw", "1234", "p@ss", "a/b+c", "/a", "é'%40")),
        ("redis://:{}@example.test", "made-up"),
        ("https://{}@example.test/repo.git", DIGEST),
        ("https://example.test/a?X-Amz-Date=1&X-Amz-Signature={}&b=2", DIGEST),
        ("https://example.test/a?sv=1&sig={}", "ab%2Fcd%3D"),
        ("{{'Authorization': 'Basic {}'}}", "bWU6bWFkZS11cA=="),
        ("Authorization: Bearer {}", "made-up"),
        ("host=db password={} port=1", "hunter2"),
        ("host=db password={} port=1", "madeup"),
        ("Server=db;Uid=me;Pwd={};", "madeup"),
        ("train.py --db-password {} --lr 1", "madeup"),
        ("['train.py', '--hub_token', '{}']", "madeup"),
        ('{{"api_key": "{}"}}', DIGEST),
        ("aws_secret_access_key = {}", "made/up+1aaaa"),
    ],
)
def test_a_shape_is_enough(text, secret):
    assert mask(text.format(secret)) == text.format("***")
    assert json.loads(mask(json.dumps(text.format(secret), ensure_ascii=False))) == text.format("***")


@pytest.mark.parametrize("form", [str, repr, json.dumps, lambda key: key[:-40], lambda key: key.replace("\n", "\r\n")])
@pytest.mark.parametrize("prefix", ["", "12:00:00 "])
def test_a_private_key_is_masked_whole_and_line_by_line(form, prefix):
    text, masker = form(private_key()), LineMasker()
    by_line = "\n".join(masker(prefix + line) for line in text.split("\n"))
    assert not [line for line in key_lines() if line[:10] in mask(text) + by_line]
    assert [masker("step 1/2"), masker(DIGEST)] == ["step 1/2", DIGEST]


def test_harmless_text_is_left_alone(monkeypatch):
    variables = {
        "TOKENIZERS_PARALLELISM": "false",
        "HF_TOKEN_PATH": "/home/me/token",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp/account.json",
        "SSH_AUTH_SOCK": "/tmp/ssh-XXk3Jq9/agent.1",
        "PWD": "/Work/project",
        "GIT_COMMIT": DIGEST,
        "GIT_AUTHOR_NAME": "Somebody Else",
        "JOB": str(uuid.UUID(int=2**127 // 7)),
        "RUN": "DiT-XL-2-ImageNet256-FP16-seed3",
        "MODEL": "ResNet50ImageNet1kV2Run3",
        "MAX_TOKENS": "20000000",
        "PAD_TOKEN": "<|endoftext|>",
        "SORT_KEY": "created_at",
        "AWS_ACCESS_KEY_ID": "trainers",
        "A_PASSWORD": "secret",
        "B_PASSWORD": "123456",
        "C_PASSWORD": "test",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("D_PASSWORD", DIGEST[10:17])
    lines = [
        *variables.values(),
        "http://localhost:8080/a@b docker://registry:5000/a@sha256:00 ssh://git@example.test:22/a http://[::1]:80/@a",
        "login(token=token, password=password, api_key=os.environ['KEY'])",
        "train.py --pad-token endoftext --token-file tokens.txt --password --verbose --secret wandb-keys",
        "The Secret wandb is missing. secret: false  tokens=4096 token=50256 key: nvidia.com/gpu",
    ]
    assert [mask(line) for line in lines] == lines
    record = {"key": "checkpoints/0000000040", "sha256": DIGEST, "step": 123456, "data": {"image_key": "image_256"}}
    assert mask_values(record) == record


def test_stored_settings_are_masked_by_their_names():
    stored = {"db": {"password": "madeup"}, "urls": [url("madeup")], "n": 1}
    assert mask_values(stored) == {"db": {"password": "***"}, "urls": [url("***")], "n": 1}


def test_a_message_holds_no_part_of_a_secret():
    assert str(UserError(f"No {HUB_TOKEN}.")) == "No ***."
    assert quoted(HUB_TOKEN) == "'***'"


@pytest.mark.parametrize("piece", ["a", "://a:", "://a:1", "password=", "?token", "eyJ-", " ", private_key()[:32]])
def test_a_long_line_is_quick(piece):
    text, started = piece * (2**16 // len(piece)), time.process_time()
    mask(text)
    line_of_secret(text)
    assert time.process_time() - started < 1


def test_a_stream_is_masked_for_earlier_handlers_and_across_writes(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO())
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("A_PASSWORD", "20261229")
    handler = logging.StreamHandler(stream)
    mask_output()
    handler.emit(logging.makeLogRecord({"msg": HUB_TOKEN}))
    print(*HUB_TOKEN, sep="")
    print("unfinished", end=" ")
    print_verbatim('{"step": 20261229}')
    stream.flush()
    assert stream.buffer.getvalue() == b'***\n***\nunfinished {"step": 20261229}'
