"""A secret is kept out of what is stored as it is: settings, manifests and code."""

import dataclasses
import io
import json
import zipfile

import pytest

from genk8s.submission.flags import Flags
from genk8s_trainers.config import Config, setting
from genk8s_trainers.config.merge import merge
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.code_bundle import pack_code
from tests.charts.rendering import ANYWHERE, helm_template
from tests.cli.submission.plans import container_of, plan
from tests.data.preparing import write_files
from tests.secrets.made_up import HUB_TOKEN, opaque, private_key, url
from tests.support.programs import ROOT

SECRET_VARIABLES = {
    "GITHUB_TOKEN": "made-up",
    "openai_key": "made-up",
    "PGPASSWORD": "4321",
    "HTTPS_PROXY": url("made-up"),
    "DATA": "https://example.test/a?X-Amz-Signature=made-up",
    "HUB": HUB_TOKEN,
    "THING": opaque(),
    "DEPLOY": private_key(),
}
HARMLESS_VARIABLES = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_TOKEN_PATH": "token",
    "GOOGLE_APPLICATION_CREDENTIALS": "/keys/account.json",
    "MAX_TOKENS": "20000000",
    "PAD_TOKEN_ID": "50256",
    "NCCL_IB_PKEY": "0x8001",
    "COMMIT": opaque(40, 0, "0123456789abcdef"),
    "WANDB_NAME": "ResNet50ImageNet1kV2Run3",
    "HTTPS_PROXY": "http://example.test:3128",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
}


def by_chart(**values):
    return helm_template("genk8s-job", *ANYWHERE, values=json.dumps(values))


def patch_file(folder, patch):
    (folder / "patch.json").write_text(json.dumps(patch))
    return str(folder / "patch.json")


def patch_of(**container):
    return {"spec": {"initContainers": [{"name": "first", "image": "a", **container}]}}


@pytest.mark.parametrize("name", SECRET_VARIABLES)
def test_both_routes_refuse_a_secret_variable(name, tmp_path):
    value = SECRET_VARIABLES[name]
    patch = patch_of(env=[{"name": name, "value": value}])
    for given in ({"env": [f"{name}={value}"]}, {"pod_patch": patch_file(tmp_path, patch)}):
        with pytest.raises(UserError, match=f"show {name} .*--secret"):
            plan(**given)
    for result in (by_chart(env={name: value}), by_chart(podPatch=patch)):
        assert f"would show {name} " in result.stderr
        assert value not in result.stderr + result.stdout


def test_both_routes_take_harmless_variables_and_references(tmp_path):
    from_secret = {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}}
    patch = patch_of(env=[from_secret, {"name": "DSN", "value": url("$(PASSWORD)")}])
    pairs = [f"{name}={value}" for name, value in HARMLESS_VARIABLES.items()]
    container = container_of(plan(env=pairs, pod_patch=patch_file(tmp_path, patch)))
    assert {entry["name"]: entry.get("value") for entry in container["env"]}.items() >= HARMLESS_VARIABLES.items()
    assert by_chart(env=HARMLESS_VARIABLES, podPatch=patch).stderr == ""


def test_both_routes_refuse_a_secret_in_an_argument(tmp_path):
    patch, override = patch_of(args=["clone", url("made-up")]), f"track.wandb_project={HUB_TOKEN}"
    with pytest.raises(UserError, match=r"spec\.initContainers\.args .*--secret"):
        plan(pod_patch=patch_file(tmp_path, patch))
    flags = Flags(None, None, "1", 0, None, None, None, None, None, None, None, None, 1, None)
    with pytest.raises(UserError, match="--secret"):
        flags.to_spec("randar", [override], "sample")
    assert "would show podPatch.spec.initContainers.args" in by_chart(podPatch=patch).stderr
    assert "would show track.wandb_project" in by_chart(overrides=[override]).stderr


@dataclasses.dataclass
class OwnConfig(Config):
    hub_token: str = setting("", "A credential.")
    mask_token: str = setting("[MASK]", "A word of the vocabulary.")
    start_token: str = setting("learned", "Another.")
    image_key: str = setting("image_256", "A column.")
    sources: list[str] = dataclasses.field(default_factory=list)


@pytest.mark.parametrize(
    "layer",
    [{"hub_token": "madeup"}, {"image_key": HUB_TOKEN}, {"sources": [url("pw")]}, {"image_key": "a/made-up-1"}],
    ids=["name", "token", "list", "environment"],
)
def test_a_new_setting_is_refused_and_a_stored_one_opens(layer, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-1")
    with pytest.raises(UserError, match=f"(?s){next(iter(layer))} holds .*--secret"):
        merge(OwnConfig, {}, layer)
    assert dataclasses.asdict(merge(OwnConfig, layer, {"train.steps": 3})).items() >= layer.items()


def test_a_default_is_no_way_in():
    schema = dataclasses.make_dataclass("Own", [("hub", str, HUB_TOKEN)], bases=(Config,))
    with pytest.raises(UserError, match="hub holds"):
        merge(schema, {})


def test_code_leaves_out_credentials_by_name_and_by_content(tmp_path):
    by_name = "id_rsa a/TLS.KEY credentials.json .git-credentials .npmrc kubeconfig prod.env token secrets/db.txt"
    by_content = {
        "deploy": private_key().encode(),
        "notes.txt": HUB_TOKEN.encode("utf-16"),
        "a/db.yaml": f"url: {url('made-up-1')}".encode(),
        "a/db.ini": f"password = {opaque()}".encode(),
    }
    kept = {
        "secrets.py": f"BEGIN = {private_key()[:31]!r}\nlogin(api_key=args.key1, url=f'{url('{pw1234567}')}')".encode(),
        "lib/token/env.py": b"",
        "tokenizer.json": b'{"password": 12345678, "secret": 7}',
        "a.py": b"secret: V1Secret = None\npassword = base64.b64decode(text)",
        "id_rsa.pub": b"ssh-rsa AAAA",
        "README.md": url("PASSWORD").encode(),
        "toy.py": (ROOT / "tests/support/toy.py").read_bytes(),
    }
    folder = write_files(tmp_path, dict.fromkeys([*by_name.split(), ".docker/config.json"], b"x") | by_content | kept)
    (folder / "link").symlink_to(folder / ".docker/config.json")
    code = pack_code(folder)
    assert sorted(zipfile.ZipFile(io.BytesIO(code.archive)).namelist()) == sorted(code.names) == sorted(kept)
    assert code.left_out == sorted([*by_name.split(), *by_content, ".docker", "link"])


@pytest.mark.parametrize("secret", [HUB_TOKEN, private_key(), url("made-up-1"), "made-up-2"], ids=range(4))
def test_source_with_a_secret_is_refused(tmp_path, monkeypatch, secret):
    monkeypatch.setenv("MY_TOKEN", "made-up-2")
    with pytest.raises(UserError, match=r"(?s)Line 2 of .*a\.py.*--secret"):
        pack_code(write_files(tmp_path, {"a.py": f"import os\nX = {secret!r}\n".encode()}))


def test_our_own_source_holds_no_secret():
    assert pack_code(ROOT / "trainers").left_out == pack_code(ROOT / "cli").left_out == []
