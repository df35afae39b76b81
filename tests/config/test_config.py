import dataclasses
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import family_names, find_family

RANDAR = find_family("randar")
FILE = "train:\n  steps: 7\ndata:\n  name: café no\noptim: {lr: 1e-4}\n"


def resolve(*overrides, file=None):
    return RANDAR.resolve("tiny", file, overrides)


def test_later_layers_win(tmp_path):
    (tmp_path / "c.yaml").write_text(FILE)
    config = resolve("train.steps=2e3", file=tmp_path / "c.yaml")
    assert (config.train.steps, config.optim.lr, config.train.micro_batch, config.train.seed) == (2000, 1e-4, 4, 0)


def test_steps_and_epochs_clear_each_other():
    assert resolve("train.epochs=2").train.steps is None
    with pytest.raises(UserError, match="exactly one"):
        resolve("train.epochs=2", "train.steps=3")


@given(st.text(min_size=1).filter(lambda text: "://" not in text and text not in ("~", "null", "Null", "NULL", "None")))
def test_text_is_literal(text):
    assert resolve(f"data.name={text}").data.name == text


@pytest.mark.parametrize("text", ["a #b", "{{ x }}", "${oc.env:HOME}", "???", "007", "no", "1e-4", "a,b", "x=y"])
def test_text_that_omegaconf_would_change_is_kept(text):
    config = resolve(f"data.name={text}")
    assert config.data.name == text
    assert RANDAR.restore(dataclasses.asdict(config)) == config


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.stpes=3", "Did you mean 'train.steps'"),
        ("train.steps=many", "train.steps must be a whole number"),
        ("train.steps=1.5", "whole number"),
        ("train.steps=0", "at least 1"),
        ("train.exact=2", "true or false"),
        ("optim.lr=nan", "finite"),
        ("train.precision=bf61", "bf16"),
        ("train=3", "section"),
        ("train.steps", "key=value"),
        ("checkpoint.keep_steps=[1,x]", "a list"),
        ("data.path=s3://key:secret@bucket/x", "holds a password"),
    ],
)
def test_a_mistake_is_named(override, words):
    with pytest.raises(UserError, match=words):
        resolve(override)


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode("utf-8-sig"),
        FILE.replace("steps: 7", "steps: 7.0").encode(),
        FILE.replace("  steps: 7", "  <<: [{steps: 7, micro_batch: 1}, {steps: 8}]\n  micro_batch: 4").encode(),
        FILE.replace("\n", "\r\n").encode(),
        f"---\n# note\n{FILE}\n\n".encode(),
        json.dumps({"train.steps": 7, "data": {"name": "café no"}, "optim": {"lr": 0.0001}}, indent="\t").encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    (tmp_path / "clean.yaml").write_text(FILE)
    (tmp_path / "OTHER.YML").write_bytes(content)
    assert resolve(file=tmp_path / "OTHER.YML") == resolve(file=tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[" * 100_000, "nested"),
        ("#" * 300_000, "too large"),
        ("train: {steps: 1, steps: 2}", "repeats"),
        ("train:\n  steps: 1\n x", "line 3"),
        ("- a", "key: value"),
        ("\n", "is empty"),
        (FILE.encode("utf-16"), "not text in the encoding UTF-8"),
        (FILE.encode("cp1252"), "not text in the encoding UTF-8"),
        (FILE.replace("  name", "\tname"), "line 4: it has a tab"),
        (FILE.replace("  name", "\xa0\xa0name"), "line 4: a no-break space"),
        (FILE.replace("steps: ", "steps:\xa0"), "line 2: a no-break space"),
        (FILE.replace("steps: 7", 'steps: "7'), "line 2: .* quoted scalar"),
        (FILE.replace("steps: 7", "steps: [7"), "line 2: .* flow sequence"),
        (FILE.replace("train:", "train"), "line 1: it lacks the `: `"),
        (FILE.replace("data:", "data"), "line 3: "),
        (FILE.replace("no", "\x1b"), "line 4: it has the control character"),
        ("train:\n  <<: 3", "line 2: `<<` needs a mapping"),
        ('{"train": {\n"steps": 1,\n}}', "JSON on line 2: a comma follows"),
        ('{"train": {"steps": 1, "steps": 2}}', "repeats"),
        ('{"a": ' * 20 + "1" + "}" * 20, "nested"),
        ('{"a": ' + "[" * 100_000, "nested"),
        ('{"data.name": "\\ud83d"}', "half of a character"),
    ],
    ids=range(22),
)
def test_a_bad_file_is_refused(tmp_path, content, words):
    (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=words):
        resolve(file=tmp_path / "c.yaml")


@pytest.mark.parametrize("form", ['{{"data": {{"name": {}}}}}', "data:\n  name: {}"])
def test_an_escaped_character_comes_back_whole(tmp_path, form):
    name = "photos \U0001f431/\U00020bb7\t\u2028"
    (tmp_path / "c").write_text(form.format(json.dumps(name)))
    assert resolve(file=tmp_path / "c").data.name == name


@pytest.mark.timeout(60)
def test_aliases_cannot_blow_a_file_up(tmp_path):
    levels = "".join(f"  - &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(14))
    (tmp_path / "c.yaml").write_text(f"checkpoint.keep_steps:\n  - &a0 [1]\n{levels}")
    with pytest.raises(UserError, match="keep_steps"):
        resolve(file=tmp_path / "c.yaml")


@pytest.mark.parametrize("name", family_names())
def test_every_preset_resolves_prints_and_reads_back_and_every_key_is_explained(name, tmp_path):
    family = find_family(name)
    assert {"tiny", "demo", family.main_preset} <= set(family.presets)
    assert [key for key, leaf in settings_of(family.schema).items() if not leaf.rules.doc] == []
    for preset in family.presets:
        config = family.resolve(preset)
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(dataclasses.asdict(config)))
        assert family.resolve("tiny", tmp_path / "c.yaml") == config
