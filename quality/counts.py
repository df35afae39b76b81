"""jump's default for a table against the Gaussian process, on three distributions of counts.

The default was chosen on the built-in `nbinom`, `bnb` and `dbeta`, so these are others. The Gaussian process
has the same network, updates, batch and sampling steps, gets standardised values, and is rounded and clipped alike.
"""

import numpy as np
from scipy import stats

from quality.bar import Bar, trained
from tests.support.programs import genk8s

ROWS, SAMPLES = 50_000, 30_000
DISTRIBUTIONS = {
    "zero-inflated": lambda rng, size: rng.negative_binomial(3, 0.15, size) * (rng.random(size) < 0.4),
    "poisson-lognormal": lambda rng, size: rng.poisson(rng.lognormal(1, 1.2, size)),
    "beta-binomial": lambda rng, size: rng.binomial(40, rng.beta(0.7, 2, size)),
}
GAUSSIAN = (
    *("diffusion.type=gaussian", "diffusion.pred_type=eps", "diffusion.loss_type=mse", "model.transform=none"),
    *("diffusion.logsnr_start=12", "diffusion.logsnr_end=-10", "data.rescale=false"),
)


def distance(run, table, fresh, *settings):
    trained("jump", run, f"data.path={table}", "data.held_out=0", "preview.every_steps=0", *settings)
    genk8s("sample", run, "--count", SAMPLES, "--out", out := run.with_name(f"{run.name}-samples"))
    return stats.wasserstein_distance(fresh, np.loadtxt(out / "samples.csv", skiprows=1))


def judge(folder):
    for name, draw in DISTRIBUTIONS.items():
        values, fresh = (draw(np.random.default_rng(seed), size) for seed, size in enumerate((ROWS, 1_000_000)))
        np.savetxt(table := folder / f"{name}.csv", values, "%d", header="count", comments="")
        ours = distance(folder / name, table, fresh)
        standardised = f"diffusion.normalize={values.mean()},{values.std()}"
        theirs = distance(folder / f"{name}-gaussian", table, fresh, *GAUSSIAN, standardised)
        floor = stats.wasserstein_distance(fresh, values[:SAMPLES])
        yield Bar(f"W1 to a million fresh {name} counts (real rows: {floor:.3f})", ours, at_most=theirs)
