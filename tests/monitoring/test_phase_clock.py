import threading

from genk8s_trainers.monitoring.phase_clock import Clock, Phase


def test_a_worker_that_is_broken_off_in_a_preview_begins_no_other_step():
    clock = Clock()
    assert not clock.hold_in(Phase.EVALUATION)
    clock.enter(Phase.EVALUATION)
    assert clock.hold_in(Phase.EVALUATION)

    training = threading.Thread(target=clock.enter, args=[Phase.DATA], daemon=True)
    training.start()
    training.join(0.2)
    assert training.is_alive()
    assert clock.phase == Phase.EVALUATION
    clock.leave(is_orderly=False)
    assert clock.phase == Phase.LEAVING
