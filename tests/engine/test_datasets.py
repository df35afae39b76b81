"""Map-style data sets, and batches and results of any shape."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, default_collate, random_split

from genk8s_trainers.config import Config
from genk8s_trainers.config.merge import merge
from genk8s_trainers.engine.batches import on_device, run_model, scalars_in
from genk8s_trainers.engine.datasets import as_dataset
from genk8s_trainers.engine.held_out import load_held_out
from genk8s_trainers.engine.loader import Loader
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.engine.setup import load_dataset
from genk8s_trainers.errors import UserError
from tests.engine.own_families import Augmented, Plain
from tests.support.programs import genk8s

CPU = torch.device("cpu")
TASK = Plain(Config(), {})


def batches_of(samples, steps, *, rank=0, size=1, collate=TASK.collate, **values):
    config = merge(Config, {"train.global_batch": 12} | {key.replace("__", "."): v for key, v in values.items()})
    dataset, parts = as_dataset(samples, collate, "load_data"), micro_batches_of(config.train, rank, size)
    return [batch for step in Loader(dataset, config, CPU).load(steps, parts) for batch in step]


def rows_of(*arguments, **options):
    return torch.cat([batch[0] for batch in batches_of(Augmented(), *arguments, **options)])


def test_every_generator_gives_other_numbers_for_each_sample_and_epoch():
    rows = rows_of(range(4))
    assert (len(rows), len(rows[:, 0].unique()), len(rows[:, 1:].unique())) == (48, 24, 3 * 48)


@settings(max_examples=15)
@given(st.integers(0, 5), st.integers(1, 5), st.integers(1, 12))
def test_a_samples_draws_do_not_depend_on_a_resume_or_on_how_the_batch_is_cut(step, size, micro_batch):
    shares = [rows_of(range(step, step + 1), rank=r, size=size, train__micro_batch=micro_batch) for r in range(size)]
    assert torch.cat(shares).equal(rows_of(range(6))[12 * step : 12 * (step + 1)])


def test_loader_processes_give_the_same_batches():
    here, there = (batches_of(Augmented(), range(2), data__workers=workers) for workers in (0, 2))
    assert repr(here) == repr(there)
    assert isinstance(there[0], tuple) and there[0][1][0].startswith("sample ")


def test_a_data_set_of_whole_batches_may_use_the_global_generators():
    class Batched(Augmented):
        def batch(self, indices, rng):
            return torch.rand(len(indices))

    first, second, again = (batches_of(Batched(), range(1), rank=rank, size=2)[0] for rank in (0, 1, 0))
    assert first.equal(again) and not first.equal(second)


def test_a_batch_method_like_that_of_hugging_face_is_not_ours():
    class Table(list):
        def batch(self, batch_size, drop_last_batch=False):
            raise AssertionError

    assert batches_of(Table({"a": n} for n in range(12)), range(1))[0]["a"].sum() == 66


@pytest.mark.parametrize(
    ("sample", "collate", "expected"),
    [
        ({"a": 1, "b": "x"}, TASK.collate, (0, ["a", "b"])),
        ((1, "x"), TASK.collate, (2, [])),
        (("x", "y"), TASK.collate, (2, [])),
        ((1, 2), default_collate, (2, [])),
        ((1, 2), list, (1, [])),
        ("text", TASK.collate, (1, [])),
        (torch.ones(2), TASK.collate, (1, [])),
    ],
)
def test_dictionaries_are_keywords_and_tuples_are_positional(sample, collate, expected):
    (batch,) = batches_of([sample] * 12, range(1), collate=collate)
    assert run_model(lambda *positional, **keywords: (len(positional), list(keywords)), batch) == expected


def test_nested_tensors_move_and_keep_their_containers():
    pair, box = collections.namedtuple("Pair", "a b"), dataclasses.make_dataclass("Box", ["a"], frozen=True)
    one = torch.ones(1)
    batch = collections.UserDict(x=[(one, "text")], pair=pair(one, None), box=box(one))
    moved = on_device(batch, torch.device("meta"))
    assert moved["x"][0][0].is_meta and moved["pair"].a.is_meta and moved["box"].a.is_meta
    assert (type(moved), moved["x"][0][1], batch["box"].a.device) == (collections.UserDict, "text", CPU)


class Stream(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (Stream(), "only iterable"),
        (iter([1]), "only iterable"),
        (DataLoader([1]), "its data set instead"),
        ({"train": [1]}, "'train' split"),
        (None, "NoneType, no data set"),
        ([torch.ones(n) for n in range(12)], r"pad them in the task's collate"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_fix(given, words):
    with pytest.raises(UserError, match=words):
        batches_of(given, range(1))


def test_the_loss_is_found_in_the_usual_results_and_only_scalars_are_logged():
    loss, logits = torch.tensor(2.0), torch.ones(3)
    output = dataclasses.make_dataclass("Output", ["logits", "loss"])(logits, loss)
    assert [scalars_in(result) for result in (loss, (loss, logits), output)] == [{"loss": loss}] * 3
    assert scalars_in({"loss": loss, "logits": logits, "cache": None, "n": 3}) == {"loss": 2, "n": 3}
    with pytest.raises(UserError, match="`labels`"):
        scalars_in({"logits": logits})
    with pytest.raises(UserError, match=r"shape \[3\]"):
        scalars_in(logits)


@pytest.mark.parametrize(
    "load",
    [
        lambda part: random_split(torch.arange(80.0).view(40, 2), [30, 10])[part],
        lambda part: np.split(np.random.permutation(np.arange(80.0).reshape(40, 2)), [30])[part],
        lambda part: torch.randn((32, 16)[part], 2),
    ],
    ids=["random_split", "permutation", "drawn"],
)
def test_random_training_and_held_out_sets_share_no_sample(load):
    task = type("Mine", (Plain,), {"load_data": lambda _: load(0), "load_held_out": lambda _: load(1)})(Config(), {})
    training, held_out = (
        {tuple(row) for row in each.batch(np.arange(len(each)), np.random.default_rng(0)).tolist()}
        for each in (load_dataset(task), load_held_out(task))
    )
    assert held_out and training.isdisjoint(held_out)


def test_a_set_of_labels_has_the_same_order_in_every_command(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "labels.py").write_text("raise ValueError(list(set('abcdefghijklmnop')))")
    first, second = (genk8s("config", f"{tmp_path}/labels.py:Labels", check=False).stderr for _ in range(2))
    assert "'p'" in first and first == second
