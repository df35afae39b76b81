"""What compilation and bf16 do for the step of the other families' demos.

Each is the engine's whole step on a batch that is loaded already, beside the same in eager float32, as the median of 5
turns. On a CPU it is processor time on one thread. Compiling is not counted.
"""

from benchmarks._timing import fastest_precision, medians
from genk8s_trainers.engine.world import pick_device
from tests.support.stepping import stepping

# Few objects, as only the step is timed.
FAMILIES = {"ebm": [], "flowsr": [], "jump": [], "mira": [], "vq": []}


def measure(folder):
    precision = fastest_precision(pick_device("auto"))
    for family, settings in FAMILIES.items():
        plain = ("train.precision=fp32", "train.compile=false", *settings)
        fast = (f"train.precision={precision}", "train.compile=true", *settings)
        with (
            stepping(folder / f"{family}-plain", family, "demo", *plain) as (_, plain_step),
            stepping(folder / f"{family}-fast", family, "demo", *fast) as (_, fast_step),
        ):
            baseline, ours = medians([plain_step, fast_step], 5)
        figure = f"{ours * 1000:.1f} ms beside {baseline * 1000:.1f} ms ({baseline / ours:.2f}x faster)"
        yield f"`{family}`, compiled, in {precision}", figure
