"""Whom the rendezvous refuses."""

import dataclasses
import json

import pytest

from genk8s_trainers.hardware.records import Defect, Finding
from genk8s_trainers.launcher.rendezvous.protocol import Member, NodeState, decode_node_state, encode
from genk8s_trainers.launcher.rendezvous.state import RoundPlanner
from genk8s_trainers.runs.causes import Cause


class Nodes:
    """A pod is named after its machine and a number, and every message goes through its encoding."""

    def __init__(self, pods, least, most, max_evictions=3):
        self.rounds, self.states, self._limits, self._now = RoundPlanner(), {}, (least, most, max_evictions), 0
        for pod in pods.split():
            self.add(pod)
        self.settle()

    def add(self, pod, **fields):
        least, most, cap = self._limits
        member = Member(pod, "", 1, len(self.states), machine=pod[0])
        self.states[pod] = NodeState("job", member, least, most, 15, max_evictions=cap)
        self.tell(pod, **fields)

    def tell(self, pod, **fields):
        self.states[pod] = dataclasses.replace(self.states[pod], **fields)
        self.rounds.hear(decode_node_state(json.loads(encode(self.states[pod]))), self._now)

    def accuse(self, pod, defect, **fields):
        self.tell(pod, finding=Finding(pod[0], defect, "", **fields))

    def lose(self, pod):
        del self.states[pod]
        self.rounds.lose(pod)

    @property
    def view(self):
        return self.rounds.decide(self._now)

    def settle(self):
        """Let the nodes follow the rendezvous, and return those that then train."""
        for _ in range(6):
            self._now += 5
            view = self.view
            for pod in self.states:
                self.tell(pod, evictions=view.evictions)
                if view.round and view.round.includes(pod):
                    self.tell(pod, round=view.round, is_busy=not view.round.ending, keeps_state=True)
        return " ".join(sorted(member.node for member in self.view.round.members)) if self.view.round else None


@pytest.mark.parametrize("defect", Defect)
def test_a_spare_takes_the_place_of_a_bad_node(defect):
    nodes = Nodes("a1 b1 c1", 2, 2)
    nodes.accuse("a1", defect)
    assert (nodes.view.round.ending, nodes.view.goes_on) == (Cause.EVICTED, True)
    assert nodes.settle() == "b1 c1"


@pytest.mark.parametrize("defect", [Defect.SLOW, Defect.CORRUPT, Defect.DEVICE_ERRORS])
def test_a_node_that_the_job_needs_stays_until_a_spare_comes(defect):
    nodes = Nodes("a1 b1", 2, 2)
    nodes.accuse("a1", defect, is_faster_without=True)
    assert (nodes.settle(), nodes.view.evictions) == ("a1 b1", ())
    nodes.add("a2")
    assert (nodes.settle(), nodes.view.evictions) == ("a1 b1", ())
    nodes.add("c1")
    assert nodes.settle() == "b1 c1"


def test_a_slow_node_stays_if_the_job_would_be_slower_without_it():
    nodes = Nodes("a1 b1", 1, 2)
    nodes.accuse("a1", Defect.SLOW)
    nodes.add("c1", is_warm=False)
    assert nodes.settle() == "a1 b1"
    nodes.accuse("a1", Defect.SLOW, is_faster_without=True)
    assert nodes.settle() == "b1"


@pytest.mark.parametrize(("defect", "then"), [(Defect.SLOW, "a1 c1"), (Defect.CORRUPT, None)])
def test_only_a_slow_node_comes_back_when_the_job_falls_short(defect, then):
    nodes = Nodes("a1 b1 c1", 2, 3)
    nodes.accuse("a1", defect, is_faster_without=True)
    assert nodes.settle() == "b1 c1"
    nodes.lose("b1")
    assert nodes.settle() == then
    nodes.add("d1")
    assert nodes.settle() == "c1 d1"


def test_the_only_holder_of_the_state_hands_it_on_first():
    nodes = Nodes("a1", 1, 2)
    nodes.add("b1", is_warm=False)
    nodes.accuse("a1", Defect.CORRUPT)
    assert nodes.settle() == "a1"
    nodes.tell("b1", is_warm=True)
    assert (nodes.settle(), nodes.view.round.is_in_place) == ("b1", True)


@pytest.mark.parametrize(("cap", "left"), [(0, "a1 b1 c1 d1"), (2, "c1 d1")])
def test_evictions_are_capped(cap, left):
    nodes = Nodes("a1 b1 c1 d1", 1, 4, max_evictions=cap)
    for pod in ("a1", "b1", "c1"):
        nodes.accuse(pod, Defect.CORRUPT)
    assert nodes.settle() == left


def test_a_new_rendezvous_refuses_a_new_pod_on_the_machine():
    nodes = Nodes("a1 b1 c1", 1, 3)
    nodes.accuse("a1", Defect.CORRUPT)
    nodes.settle()
    nodes.lose("a1")
    nodes.rounds = RoundPlanner()
    for pod in ("b1", "c1"):
        nodes.tell(pod)
    nodes.add("a2")
    assert nodes.settle() == "b1 c1"
