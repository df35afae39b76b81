"""The toy on machines that fail. A switch is a file named after the fault and the machine, such as `flip-weights-b`."""

import os
import sys
import time

from toy_family import FAMILY

__all__ = ["FAMILY"]


def install():
    import torch
    import toy

    from genk8s_trainers.engine.loop import Loop

    def switch(fault):
        return toy.switch(f"{fault}-{os.environ.get('GENK8S_NODE')}")

    def fires(fault):
        """Once, in the process whose local rank the file holds, or else in the first."""
        is_due = switch(fault).exists() and os.environ["LOCAL_RANK"] == (switch(fault).read_text() or "0")
        if is_due:
            switch(fault).unlink()
        return is_due

    step, forward, multiply = Loop._step, toy.Regressor.forward, torch.mm

    def faulty_step(self, steps):
        groups = self.training.state.groups
        targets = {
            "weights": groups["model"]["layers.0.weight"],
            "moment": groups["optimizer"]["layers.0.weight.exp_avg_sq"],
            "average": groups["ema"]["layers.0.weight"],
        }
        for name, tensor in targets.items():
            if fires(f"flip-{name}"):
                # The weights get the lowest bit. In an average that one would soon be rounded away.
                tensor.view(torch.int32)[0, 0] ^= 1 if name == "weights" else 2**22
        if fires("device-error"):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return step(self, steps)

    def slow_forward(self, inputs, targets):
        if switch("slow").exists() and toy.switch("slow").exists():
            time.sleep(2 * toy.MICRO_BATCH_SECONDS)
        return forward(self, inputs, targets)

    Loop._step, toy.Regressor.forward = faulty_step, slow_forward
    torch.mm = lambda *factors: multiply(*factors).add_(switch("miscalculate").exists())


# The launcher reads this file too, and has no torch.
if "torch" in sys.modules:
    install()
