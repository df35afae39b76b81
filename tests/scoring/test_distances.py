"""The distances against their textbook forms."""

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from genk8s_trainers.scoring import distances
from genk8s_trainers.scoring.distances import coverage, frechet_distance


def points(seed, count, width):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, width)) @ rng.normal(size=(width, width)) + rng.normal(size=width)


@given(st.integers(0, 1000), st.integers(20, 60), st.integers(2, 8))
def test_the_frechet_distance_is_that_of_the_matrix_root(seed, count, width):
    a, b = points(seed, count, width), points(seed + 1, count + 3, width)
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b - 2 * scipy.linalg.sqrtm(cov_a @ cov_b))
    assert frechet_distance(torch.tensor(a), torch.tensor(b)) == pytest.approx(expected.real, rel=1e-6)


def test_it_stays_exact_with_fewer_images_than_features():
    a = torch.tensor(points(0, 5, 384))
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-6)
    assert frechet_distance(a, a + 2) == pytest.approx(4 * 384)
    collapsed = a.mean(0).expand(5, -1)
    assert frechet_distance(a, collapsed) == pytest.approx(float(a.var(0).sum()))


def test_coverage_counts_points_within_the_third_neighbour(monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK_DISTANCES", 700)
    real, drawn = points(0, 100, 3), points(1, 80, 3)
    radii = np.sort(cdist(real, real))[:, 3]
    expected = (cdist(drawn, real) <= radii).any(1).mean()
    assert 0.1 < expected < 0.9
    assert coverage(torch.tensor(drawn), torch.tensor(real)) == pytest.approx(expected)


def test_a_model_that_repeats_one_real_image_is_precise_and_recalls_only_that():
    real = torch.tensor(points(0, 50, 384)).float()
    drawn = real[:1].expand(50, -1)
    assert (coverage(drawn, real), coverage(real, drawn)) == (1, 1 / 50)
