from genk8s_trainers.monitoring.phase_clock import Clock, Phase


def test_the_launcher_hears_at_once_when_a_step_that_compiles_begins_and_ends():
    clock, heard = Clock(), []
    clock.on_shown_startup = lambda: heard.append(clock.shown_phase)
    clock.enter(Phase.JOINING)
    clock.expect_compiling()
    for _ in range(2):
        clock.enter(Phase.DATA)
        clock.enter(Phase.COMPUTE)
        clock.finish_step(is_redone=False)
    assert heard == [Phase.JOINING, Phase.STARTUP, Phase.COMPUTE]


def test_a_broken_step_and_the_time_until_the_next_group_count_as_recovery():
    clock = Clock()
    clock.enter(Phase.COMPUTE)
    clock.leave(is_orderly=False)
    clock.enter(Phase.DATA)
    assert clock.phase == Phase.LEAVING
    clock.rejoin()
    clock.enter(Phase.JOINING)
    assert clock.part_seconds().keys() == {"startup", "recovery"}
