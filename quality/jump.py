"""A real table of counts, scikit-learn's digits, goes through `prepare`, `run`, `sample` and `eval` as a CSV file."""

import numpy as np
from sklearn.datasets import load_digits

from quality.bar import Bar, scores_of, trained
from tests.support.programs import genk8s

COUNT = 2000


def train(folder):
    digits = load_digits()
    np.savetxt(folder / "digits.csv", digits.data, "%d", ",", header=",".join(digits.feature_names), comments="")
    genk8s("prepare", "jump", folder / "digits.csv", "--out", folder / "data")
    return trained("jump", folder / "run", f"data.path={folder / 'data'}")


def correlations(rows):
    return np.corrcoef(rows.T)[np.triu_indices(rows.shape[1], 1)]


def judge(folder):
    run = train(folder)
    genk8s("sample", run, "--count", COUNT, "--out", folder / "samples")
    real, drawn = load_digits().data, np.loadtxt(folder / "samples/samples.csv", delimiter=",", skiprows=1)
    zeros = (real == 0).mean(), (drawn == 0).mean()
    yield Bar(f"gap in the share of zeros ({zeros[1]:.3f} for {zeros[0]:.3f})", abs(zeros[1] - zeros[0]), at_most=0.02)
    gaps = np.abs(drawn.mean(0) - real.mean(0))
    yield Bar("mean gap between column means, on 0 to 16", gaps.mean(), at_most=0.3)
    yield Bar("greatest gap between column means", gaps.max(), at_most=1.0)
    # Columns drawn each by itself would pass all of the above.
    varying = real.std(0) > 1
    likeness = np.corrcoef(correlations(real[:, varying]), correlations(drawn[:, varying]))[0, 1]
    yield Bar("correlation between the real and drawn correlations of columns", likeness, at_least=0.9)
    yield Bar(
        "W1 of a column to held-out rows",
        scores_of(run)["w1_held"],
        at_most=0.7,
    )
