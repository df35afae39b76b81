"""How near the `gamma` and `nbinom` presets come to their data vs. Gaussian noise.

Each trains for 3,000 updates with averaged weights and one seed. W1 is of 100,000 samples against the 100,000 training
values; the original's code gets 0.39 and 5.29 at the same settings. The Gaussian process has the same network and
budget, predicts the noise, gets standardised data, and draws 20,000 samples.
"""

import json
from concurrent.futures import ThreadPoolExecutor

from genk8s_trainers.families.jump.builtin import draw
from genk8s_trainers.families.jump.data_config import SyntheticConfig
from tests.support.programs import genk8s

BARS = {"gamma": 0.6, "nbinom": 7.0}
BUDGET = ("train.steps=3000", "train.seed=468", "ema.decay=0.9999", "preview.every_steps=0", "metrics.port=null")


def distance(out, preset, settings):
    genk8s("run", "jump", "--preset", preset, "--out", out, *BUDGET, *settings)
    return json.loads(genk8s("eval", out, "--json", "eval.held_out_count=0").stdout)["scores"]["w1"]


def gaussian(preset):
    """It gets standardised data, without which it is no fair peer. It has no counts to share, so it draws fewer."""
    values = draw(preset, SyntheticConfig())
    process = ["diffusion.type=gaussian", "diffusion.pred_type=eps"]
    return [*process, f"diffusion.normalize={values.mean()},{values.std()}", "eval.count=20000", "sample.batch=1000"]


def measure(folder):
    with ThreadPoolExecutor(2 * len(BARS)) as pool:
        jumps = {name: pool.submit(distance, folder / name, name, []) for name in BARS}
        peers = {name: pool.submit(distance, folder / f"{name}-gaussian", name, gaussian(name)) for name in BARS}
        for name in BARS:
            yield f"W1 on `{name}`", f"{jumps[name].result():.2f} (Gaussian: {peers[name].result():.2f})"
    assert all(jumps[name].result() <= bar for name, bar in BARS.items()), "A distance is above its bar."
