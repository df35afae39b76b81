import asyncio
import dataclasses
import socket

from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.launcher.rendezvous.protocol import Member, NodeState, Start, encode
from genk8s_trainers.launcher.rendezvous.state import LAST_CALL_SECONDS, RoundPlanner
from genk8s_trainers.runs.causes import Cause
from tests.support.agents import form_and_reform


def node_state(number, **fields):
    return NodeState("job", Member(f"node-{number}", "", 1, number), 2, 4, 15, **fields)


def test_64_agents_form_and_reform_beside_strangers(new_job, tmp_path):
    job = new_job(tmp_path / "run", nodes="32:64")
    job.wait_for_output("Listening")
    for message in (b"GET / HTTP/1.1\r\n\r\n", b"[]\n", b'{"job": 1}\n', encode(node_state(0))):
        with socket.create_connection(("127.0.0.1", job.port)) as stranger:
            stranger.sendall(message)
    *_, group = asyncio.run(form_and_reform(job.id, job.port, 64))
    assert [member.node for member in group.members] == [*(f"node-{n}" for n in range(1, 64)), "newcomer"]
    assert {member.address for member in group.members} == {"127.0.0.1"}
    assert "Traceback" not in job.rendezvous.output


def test_a_group_that_is_not_full_waits_for_the_last_call():
    rounds = RoundPlanner()
    rounds.hear(node_state(0), 0)
    assert rounds.decide(100).round is None
    rounds.hear(node_state(1), 100)
    assert rounds.decide(100 + LAST_CALL_SECONDS / 2).round is None
    assert len(rounds.decide(100 + LAST_CALL_SECONDS).round.members) == 2


def test_a_new_coordinator_waits_a_while_for_the_members_of_a_running_round():
    first, second = RoundPlanner(), RoundPlanner()
    for number in range(4):
        first.hear(node_state(number), 0)
    running = dataclasses.replace(first.decide(0).round, start=Start(1, 1234))
    for number in range(3):
        second.hear(node_state(number, round=running, is_busy=True), 0)
    assert second.decide(14).round == running
    assert second.decide(16).round.ending == Cause.NODE_LOST


@given(st.lists(st.tuples(st.sampled_from(["arrive", "vanish", "follow", "wait"]), st.integers(0, 5)), max_size=80))
def test_rounds_never_overlap_and_always_come_back(events):
    rounds, nodes, now, names = RoundPlanner(), {}, 0, iter(range(1000))

    def follow(slot):
        group, own = rounds.decide(now).round, nodes[slot]
        if group and group.includes(own.member.node):
            nodes[slot] = dataclasses.replace(own, round=group, is_busy=not group.ending)
            rounds.hear(nodes[slot], now)

    for event, slot in events:
        if event == "arrive" and slot not in nodes:
            nodes[slot] = node_state(next(names))
            rounds.hear(nodes[slot], now)
        elif event == "vanish" and slot in nodes:
            rounds.lose(nodes.pop(slot).member.node)
        elif event == "follow" and slot in nodes:
            follow(slot)
        now += slot * (event == "wait")
        group = rounds.decide(now).round
        assert group is None or 2 <= len(group.members) <= 4
        assert all(group and own.round.id == group.id for own in nodes.values() if own.is_busy)

    now += LAST_CALL_SECONDS
    for slot in [*nodes] * 3:
        follow(slot)
    group = rounds.decide(now).round
    assert (len(group.members), group.ending) == (min(4, len(nodes)), None) if len(nodes) > 1 else group is None


def test_a_node_of_another_kind_is_left_out_even_if_it_is_the_oldest():
    rounds = RoundPlanner()
    for number, kind in enumerate(["CPUs", "GPUs", "GPUs"]):
        rounds.hear(dataclasses.replace(node_state(number), member=Member(str(number), "", 1, number, kind)), 0)
    assert [member.node for member in rounds.decide(LAST_CALL_SECONDS).round.members] == ["1", "2"]


def test_nodes_of_another_kind_never_take_over_a_job_that_has_begun():
    def of_kind(number, kind, **fields):
        return dataclasses.replace(node_state(number, **fields), member=Member(f"node-{number}", "", 1, number, kind))

    rounds = RoundPlanner()
    for number in range(2):
        rounds.hear(of_kind(number, "old"), 0)
    running = dataclasses.replace(rounds.decide(100).round, start=Start(1, 1234))
    for number in range(2):
        rounds.hear(of_kind(number, "old", round=running, is_busy=True), 100)
    for number in range(2, 6):
        rounds.hear(of_kind(number, "new"), 100)
    assert rounds.decide(200).round == running


def after_a_round(rounds, size, **fields):
    """Let `size` nodes train, lose the first, and have the others report these fields."""
    for number in range(size):
        rounds.hear(node_state(number), 0)
    group = rounds.decide(LAST_CALL_SECONDS).round
    rounds.lose("node-0")
    for number in range(1, size):
        rounds.hear(node_state(number, round=group, **fields), LAST_CALL_SECONDS)
    return group


def names_in(view):
    return [member.node for member in view.round.members]


def test_survivors_go_on_at_once_and_a_cold_node_joins_only_when_it_is_warm():
    rounds = RoundPlanner()
    after_a_round(rounds, 3, keeps_state=True)
    rounds.hear(node_state(7, is_warm=False), LAST_CALL_SECONDS)
    view = rounds.decide(LAST_CALL_SECONDS)
    assert (names_in(view), view.round.is_in_place, view.goes_on) == (["node-1", "node-2"], True, True)
    assert rounds.decide(100).round.ending is None
    rounds.hear(node_state(7), 100)
    assert rounds.decide(100).round.ending == Cause.RESIZED


def test_a_job_below_its_least_size_must_save_and_takes_even_a_cold_node():
    rounds = RoundPlanner()
    after_a_round(rounds, 2, keeps_state=True)
    assert (rounds.decide(100).round, rounds.decide(100).goes_on) == (None, False)
    rounds.hear(node_state(0, is_warm=False), 100)
    assert names_in(rounds.decide(100)) == ["node-1", "node-0"]


def test_a_start_from_the_store_waits_for_the_last_save():
    rounds = RoundPlanner()
    group = after_a_round(rounds, 3, is_settling=True)
    rounds.hear(node_state(1, round=group), 100)
    assert rounds.decide(100).round is None
    rounds.hear(node_state(2, round=group), 100)
    assert not rounds.decide(100).round.is_in_place


def test_the_state_of_a_node_that_was_left_behind_does_not_count():
    rounds = RoundPlanner()
    first = after_a_round(rounds, 3, keeps_state=True)
    second = rounds.decide(100).round
    rounds.lose("node-1")
    rounds.hear(node_state(2, round=second), 100)
    rounds.hear(node_state(0, round=first, keeps_state=True), 100)
    assert not rounds.decide(200).round.is_in_place


def test_a_leaving_node_need_not_save_while_one_that_holds_the_state_stays():
    rounds = RoundPlanner()
    group = after_a_round(rounds, 3, keeps_state=True)
    rounds.hear(node_state(1, round=group, keeps_state=True, is_leaving=True), 100)
    view = rounds.decide(100)
    assert (view.goes_on, view.relieved) == (False, ("node-1",))
    rounds.hear(node_state(2, round=group, keeps_state=True, is_leaving=True), 100)
    assert not rounds.decide(100).relieved
