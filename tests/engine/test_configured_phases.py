"""Phases whose optimisers the settings describe."""

import pytest
import torch
from torch import nn

from genk8s_trainers.config import Config
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.task import Task
from genk8s_trainers.engine.updater import Updaters
from genk8s_trainers.errors import UserError


class Pair(Task):
    names = None

    def load_data(self):
        return []

    def build_model(self):
        return nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})

    def phase_parameters(self, model):
        return self.names and {
            phase: [p for n in own for p in model[n].parameters()] for phase, own in self.names.items()
        }


def updaters(names, **hooks):
    task = type("Changed", (Pair,), {"names": names, **hooks})(Config(), {})
    return Updaters(task, Layout(task.build_model()))


def test_the_state_has_the_names_of_one_optimisers_so_a_run_may_gain_phases():
    phased = updaters({"second": "b", "first": "a"})
    assert [list(each.optimizer.parameters) for each in phased] == [["b.weight", "b.bias"], ["a.weight", "a.bias"]]
    assert phased.tensors().keys() == updaters(None).tensors().keys()


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"first": "a"}, "b.weight, b.bias to no phase"),
        ({"first": "ab", "second": "b"}, "b.weight, b.bias to no phase or to several"),
        ({"first": "ab", "second": ""}, "second has no trainable"),
    ],
)
def test_each_parameter_needs_one_phase(names, words):
    with pytest.raises(UserError, match=words):
        updaters(names)


def test_a_task_has_one_kind_of_optimiser():
    with pytest.raises(UserError, match="Keep one"):
        updaters({"first": "ab"}, build_optimizer=lambda _, model: torch.optim.SGD(model.parameters()))
