"""A stand-in for a GPU under NCCL, and the toy on it. Files switch its faults on, as they do the toy's.

A collective runs on another thread and never fails: with a dead peer it only waits. An abort ends it as if it had
succeeded, on all ranks of the group, and leaves the finite numbers that were there before.
"""

import os
import sys
import time
import uuid

from toy_family import FAMILY

__all__ = ["FAMILY"]


def install():
    from toy import fires, hold, switch

    from genk8s_trainers.distributed import transport
    from genk8s_trainers.distributed.world import GroupBrokenError
    from genk8s_trainers.engine import gradients

    def _count(event):
        """The file's size tells a test how many sums this rank has begun or finished in its group."""
        with switch(f"{event}-{os.environ['RANK']}").open("a") as file:
            file.write(".")

    class AsyncDevice(transport.Gloo):
        is_hung = False
        _aborted, _broadcasts = None, 0

        def connect(self, store, rank, size, timeout):
            hold(f"connect-{rank}")
            for event in ("begun", "summed"):
                switch(f"{event}-{os.environ['RANK']}").write_text("")
            super().connect(store, rank, size, timeout)
            self._aborted = switch("aborted-" + store.compare_set("name", "", uuid.uuid4().hex).decode())

        def mark(self):
            return _never if AsyncDevice.is_hung else super().mark()

        def all_reduce(self, tensor):
            AsyncDevice.is_hung |= fires("hang-device")
            if AsyncDevice.is_hung:
                return _never
            is_late = fires("late")
            _count("begun")
            done = self._run(tensor, super().all_reduce, lambda: _count("summed"))
            # The others get the sum, and the last part of it never reaches this rank.
            return self._until_aborted(_never) if is_late else done

        def broadcast(self, tensor, source):
            self._broadcasts += 1
            if self._broadcasts == 2 and source == int(os.environ["RANK"]):
                # The weights have been sent, and the optimiser's state has not.
                hold("transfer")
            return self._run(tensor, lambda copy: transport.Gloo.broadcast(self, copy, source))

        def abort(self):
            if switch("stuck-abort").exists():
                time.sleep(3600)
            if self._aborted:
                self._aborted.touch()

        def _run(self, tensor, start, on_done=lambda: None):
            copy = tensor.clone()
            has_finished = start(copy)

            def finish(seconds):
                try:
                    if not has_finished(seconds):
                        return False
                except RuntimeError:
                    return _never(seconds)
                tensor.copy_(copy)
                on_done()
                return True

            return self._until_aborted(finish)

        def _until_aborted(self, has_finished):
            return lambda seconds: self._aborted.exists() or has_finished(seconds)

    gate = gradients._gate

    def faulty_gate(share, reductions):
        try:
            gate(share, reductions)
        except GroupBrokenError:
            if switch("abort-at-once").exists() or switch("no-gate").exists():
                share.world.abort()
            # Under DDP the update is queued by now, and runs as soon as the abort ends the reduction.
            if not switch("no-gate").exists():
                raise

    transport.TRANSPORTS["cpu"], gradients._gate = AsyncDevice, faulty_gate


def _never(seconds):
    time.sleep(seconds)
    return False


# The launcher reads this file too, and has no torch.
if "torch" in sys.modules:
    install()
