"""What compilation and bf16 do for the step of the other families' demos, and of ebm's `shapes`.

Each figure is the engine's whole step on a batch that is loaded already, vs. the same step in eager float32. So it
compares two settings of genk8s, and no peer. It is the median of 5 turns, and on a CPU it is processor time on one
thread. Compiling is not counted.
"""

from benchmarks._timing import compile_for_one_thread, fastest_precision, medians
from genk8s_trainers.distributed.world import pick_device
from tests.support.stepping import stepping

MODELS = {
    "ebm": ["shapes"],
    "flowsr": ["demo"],
    "jump": ["demo"],
    "mira": ["demo", "data.builtin_count=20"],
    "vq": ["demo"],
}


def measure(folder):
    compile_for_one_thread()
    precision = fastest_precision(pick_device("auto"))
    for family, (preset, *settings) in MODELS.items():
        plain = ("train.precision=fp32", "train.compile=false", *settings)
        fast = (f"train.precision={precision}", "train.compile=true", *settings)
        with (
            stepping(folder / f"{family}-plain", family, preset, *plain) as (_, plain_step),
            stepping(folder / f"{family}-fast", family, preset, *fast) as (_, fast_step),
        ):
            baseline, ours = medians([plain_step, fast_step], 5)
        figure = f"{ours * 1000:.1f} ms vs. {baseline * 1000:.1f} ms ({baseline / ours:.2f}x faster)"
        yield f"`{family}`, compiled, in {precision}", figure
