"""Settings that are dictionaries, tuples or unions."""

import dataclasses
import json
import pathlib
from typing import Any, Literal

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.config import Config, setting
from genk8s_trainers.config.files import read_config_file
from genk8s_trainers.config.merge import as_overrides, merge, parse_overrides, refuse_secret
from genk8s_trainers.config.settings import flatten
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import restore_config
from genk8s_trainers.runs.settings import changes_between
from genk8s_trainers.secrets import mask_values


@dataclasses.dataclass
class Net:
    widths: tuple[int, ...] = (8, 16)
    rates: dict[int, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Rich(Config):
    net: Net = dataclasses.field(default_factory=lambda: Net(widths=(4,)))
    weights: dict[str, float] = setting({"a": 1, "b": 2}, "Of each loss.", minimum=0)
    extra: dict[str, Any] = setting({}, "Anything.")
    groups: dict[str, dict[int, tuple[str, float]]] = setting({}, "Nested.")
    betas: tuple[float, float] = (0.9, 0.999)
    size: int | str = "auto"
    scale: float | list[float] | None = None
    mode: Literal["fast", "slow", 3] = "fast"
    pairs: list[tuple[int, str]] = setting([], "Pairs.")


def resolve(*overrides, layer=None):
    return merge(Rich, {}, layer or {}, parse_overrides(overrides))


def test_defaults_have_their_declared_types():
    config = resolve()
    assert repr((config.net, config.weights)) == repr((Net((4,), {}), {"a": 1.0, "b": 2.0}))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["betas=[0.9,0.95]"], (0.9, 0.95)),
        (["betas=0.9,1"], (0.9, 1.0)),
        (["betas=(0.9, 1e-3)"], (0.9, 0.001)),
        (["net.widths=3"], (3,)),
        (["net.widths=[]"], ()),
        (["net.rates={10: 1}", "net.rates.2=0.5"], {10: 1.0, 2: 0.5}),
        (["weights={c: 1}"], {"c": 1.0}),
        (["weights={}"], {}),
        (["weights.a=3", "weights.layer.0=4"], {"a": 3.0, "b": 2.0, "layer.0": 4.0}),
        (["weights.a=3", "weights={c: 1}", "weights.a=4"], {"c": 1.0, "a": 4.0}),
        (["extra={a: 1, b: '1', c: [no, true, null, 007]}"], {"a": 1, "b": "1", "c": ["no", True, None, "007"]}),
        (["extra.unet.lr=1e-4", "extra.unet.name=${x},y"], {"unet": {"lr": 1e-4, "name": "${x},y"}}),
        (["groups.a.1=x,2"], {"a": {1: ("x", 2.0)}}),
        (["size=64"], 64),
        (['size="64"'], "64"),
        (["size=[a] b"], "[a] b"),
        (["scale=2"], 2.0),
        (["scale=1,2"], [1.0, 2.0]),
        (["scale=null"], None),
        (["mode=3"], 3),
        (["pairs=[[1, 2], [3, b]]"], [(1, "2"), (3, "b")]),
    ],
)
def test_an_override_arrives_as_declared(overrides, expected):
    values = flatten(dataclasses.asdict(resolve(*overrides)), Rich)
    (key,) = (key for key in values if overrides[0].startswith((f"{key}=", f"{key}.")))
    assert repr(values[key]) == repr(expected)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("betas=0.9", r"betas must be a list of 2 \(a number; a number\), not '0.9'"),
        ("net.widths=1,x", "each item a whole number"),
        ("net.rates.x=1", "Each key of net.rates must be a whole number"),
        ("net.rates={1: 1, 1.0: 2}", "net.rates must be a dictionary"),
        ("weights=3", "weights must be a dictionary"),
        ("weights.a=much", "weights.a must be a number"),
        ("weights.a=-1", "weights.a must be at least 0"),
        ("weights.a=inf", "finite"),
        ("weights={a: 1", "not valid YAML"),
        ("extra={a:1}", "a colon and a space"),
        ("betas.0=1", "betas is not a dictionary"),
        ("scale=x", "a number or a list .* or null"),
        ("mode=quick", '"fast" or "slow" or 3'),
        ("wieghts.a=1", "Did you mean 'weights'"),
    ],
)
def test_a_wrong_value_is_named(override, words):
    with pytest.raises(UserError, match=words):
        resolve(override)


@pytest.mark.parametrize("value", [{"a": {1: 2}}, {"a": pathlib.Path()}, {"a": {1, 2}}])
def test_any_holds_only_what_json_brings_back(value):
    with pytest.raises(UserError, match="extra must be"):
        resolve(layer={"extra": value})


@pytest.mark.parametrize(
    "override",
    [
        "extra={db: {password: hunter2hunter}}",
        "extra.api_key=hunter2hunter",
        "pairs=[[1, 's3://key:hunter2hunter@bucket']]",
        "weights={'s3://key:hunter2hunter@bucket': 1}",
    ],
)
def test_a_secret_inside_is_refused_and_not_shown(override):
    for check in (resolve, lambda text: refuse_secret(*text.split("=", 1))):
        with pytest.raises(UserError, match="secret") as error:
            check(override)
        assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("hint", [set[int], pathlib.Path, dict[float, int], list[Net], Net | None, "Missing"])
def test_an_unsupported_type_is_named(hint):
    with pytest.raises(UserError, match=r"Mine\.odd is declared as|type in Mine is unknown"):
        merge(dataclasses.make_dataclass("Mine", [("odd", hint, None)], bases=(Config,)))


def test_a_forgotten_decorator_is_named():
    class Mine(Config):
        width: int = 3

    with pytest.raises(UserError, match="@dataclass"):
        merge(Mine)


@pytest.mark.timeout(60)
def test_aliases_cannot_blow_a_dictionary_up(tmp_path):
    levels = "".join(f"  k{n}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    (tmp_path / "c.yaml").write_text(f"extra:\n  first: &a0 [1]\n{levels}")
    with pytest.raises(UserError, match="over 100,000 items"):
        resolve(layer=read_config_file(tmp_path / "c.yaml"))


def test_a_printed_config_reads_back_and_a_files_entry_travels_alone(tmp_path):
    config = resolve("net.rates={10: 1, 2: 3}", "extra={a: '1', b: {}}", "size='7'", "pairs=[[1, no]]")
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(mask_values(dataclasses.asdict(config)), sort_keys=False))
    assert repr(resolve(layer=read_config_file(tmp_path / "c.yaml"))) == repr(config)
    layer = {"weights.a": 5, "extra.b.c": "1"}
    assert as_overrides(resolve(layer=layer), layer) == {"weights.a": "5.0", "extra.b.c": '"1"'}


texts = st.text(max_size=6) | st.sampled_from(["1", "null", "", "a.b", "1e3", "true", "${x}", "???", "[1]", "a", "<<"])
whole, numbers = st.integers(-(2**62), 2**62), st.floats(0, 1e18)
anything = st.recursive(
    st.none() | st.booleans() | whole | numbers | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=5,
)
layers = st.fixed_dictionaries(
    {
        "net.widths": st.lists(whole, max_size=3).map(tuple),
        "net.rates": st.dictionaries(whole, numbers, max_size=3),
        "weights": st.dictionaries(texts, numbers, max_size=3),
        "extra": st.dictionaries(texts, anything, max_size=3),
        "groups": st.dictionaries(texts, st.dictionaries(whole, st.tuples(texts, numbers), max_size=2), max_size=2),
        "size": whole | texts,
        "scale": st.none() | numbers | st.lists(numbers, max_size=2),
        "pairs": st.lists(st.tuples(whole, texts), max_size=2),
    }
)


@given(layers)
def test_values_survive_a_store_a_resume_and_a_submission(layer):
    config, other = resolve(layer=layer), resolve("weights={other: 1}", "extra.other=1")
    values = flatten(dataclasses.asdict(config), Rich)
    assert repr({key: values[key] for key in layer}) == repr(layer)
    stored = json.loads(json.dumps(dataclasses.asdict(config)))
    sent = [f"{key}={text}" for key, text in as_overrides(config, layer).items()]
    for again in (restore_config(Rich, stored), restore_config(Rich, flatten(stored)), resolve(*sent)):
        assert repr(again) == repr(config)
    for old in (stored, flatten(stored)):
        assert changes_between(old, config) == changes_between(old, stored) == []
        for new in (other, dataclasses.asdict(other)):
            assert {"weights", "extra"} <= {change.key.partition(".")[0] for change in changes_between(old, new)}
