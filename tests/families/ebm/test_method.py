import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

from genk8s_trainers.engine import compiling
from genk8s_trainers.families.ebm import FAMILY
from genk8s_trainers.families.ebm.annealing import anneal
from genk8s_trainers.families.ebm.composition import Composition, Point, Term
from genk8s_trainers.families.ebm.mcmc import Chains
from genk8s_trainers.families.ebm.metadata import FACTOR, DataMetadata
from genk8s_trainers.families.ebm.model import ImageDenoiser, PlaneDenoiser
from genk8s_trainers.families.ebm.outputs import ImageSampler
from genk8s_trainers.families.ebm.schedule import kept_levels, levels_of
from genk8s_trainers.families.ebm.terms import Member, mixture_turns
from tests.families.ebm.cases import COSINE, PLANE_LEVELS, Exact, product_hits, sampling

LEVEL = PLANE_LEVELS[50]
SPHERE, CYLINDER = torch.tensor([[1]]), torch.tensor([[2]])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def standard_normal(x, level):
    return Point(x, level.sigma * x, level.sigma * x.double().square().sum(1) / 2)


def run_on_normal(sampler, shape, **changes):
    chains = Chains(standard_normal, sampler, sampling(scale_by_beta=False, **changes))
    return chains.run(standard_normal(torch.randn(shape), LEVEL), LEVEL).x, chains


def tiny_model(*overrides):
    """With no layer at zero."""
    model = ImageDenoiser(FAMILY.resolve("tiny", None, overrides), DataMetadata("class", [3]))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(
    ("sampler", "step", "variance"), [("mala", 0.5, 1), ("mala", 1.5, 1), ("hmc", 1.8, 1), ("ula", 0.5, 4 / 3)]
)
def test_only_the_metropolis_samplers_keep_a_normal_as_it_is(sampler, step, variance):
    x, chains = run_on_normal(sampler, (20_000, 1), step_size=step, moves=100, leapfrog=1, damping=0.9)
    assert float(x.var()) == pytest.approx(variance, rel=0.035)
    assert sampler == "ula" or 0.3 < chains.acceptance[0].rate < 0.95


@pytest.mark.parametrize(("sampler", "step"), [("mala", 1e-3), ("mala", 30), ("hmc", 0.01), ("hmc", 1e20)])
def test_tuning_reaches_the_target_rate_and_no_overflow_is_accepted(sampler, step):
    x, chains = run_on_normal(sampler, (200, 50), step_size=step, moves=350, target_acceptance=0.6)
    chains.run(standard_normal(x, LEVEL), LEVEL)
    assert float(chains.acceptance[-1].rate) == pytest.approx(0.6, abs=0.03)
    assert float(x.var()) == pytest.approx(1, abs=0.06)


def exactly(names, sampler, count, **changes):
    model, settings = Exact(*names), sampling("demo", clip=False, **changes)
    target = Composition([Term(model, 0), Term(model, 1)], settings)
    return anneal(target, torch.randn(count, 2), PLANE_LEVELS, sampler, settings)[0]


def test_with_exact_densities_hmc_finds_the_product_that_reverse_diffusion_misses():
    assert product_hits(exactly(["ring", "bar"], "reverse", 2000)) == pytest.approx(0.62, abs=0.04)
    x = exactly(["ring", "bar"], "hmc", 600)
    assert product_hits(x) >= 0.90
    assert float((x[:, 1] > 0).float().mean()) == pytest.approx(0.5, abs=0.07)


def test_an_exact_negation_leaves_the_hole():
    x = exactly(["square", "centre"], "uhmc", 300, operation="negation", moves=3)
    assert (x.abs() < 0.3).all(1).float().mean() < 0.02


@pytest.mark.parametrize(("sampler", "evaluations"), [("reverse", 100), ("mala", 1080), ("hmc", 1570)])
def test_mcmc_corrects_the_level_that_was_reached_and_no_point_is_evaluated_twice(sampler, evaluations):
    levels, asked = levels_of(COSINE, 1000, "100"), []

    def target(x, level):
        asked.append(level.t)
        return standard_normal(x, level)

    _, report = anneal(target, torch.randn(2, 1), levels, sampler, sampling())
    assert len(asked) == evaluations and asked[0] == 999
    assert [row.t for row in report] == [level.t for level in levels[98:49:-1]] * (sampler != "reverse")


@pytest.mark.parametrize("sampler", ["reverse", "hmc"])
def test_the_last_step_adds_no_noise(sampler):
    def all_at_a_half(x, level):
        away = x - 0.5 * level.signal**0.5
        return Point(x, away / level.sigma, away.square().sum(1) / (2 * level.sigma))

    x, _ = anneal(all_at_a_half, torch.randn(9, 1), levels_of(COSINE, 100, "5"), sampler, sampling(mcmc_share=1))
    torch.testing.assert_close(x, torch.full_like(x, 0.5))


@torch.no_grad()
def test_each_operation_on_labels_and_runs_is_its_formula():
    first, second, plain = tiny_model(), tiny_model("model.form=energy_l2"), tiny_model("model.form=epsilon")
    x = torch.randn(2, 3, 8, 8)
    terms = [Term(first, SPHERE), Term(first, CYLINDER), Term(second, SPHERE), Term(plain, CYLINDER)]

    def alone(model, label):
        return Composition([Term(model, label)], sampling(guidance=1))(x, LEVEL)

    def check(chosen, operation, formula):
        point = Composition(terms[:chosen], sampling(guidance=3, operation=operation))(x, LEVEL)
        assert (point.energy is None) == (chosen == 4)
        for field in ("eps",) if chosen == 4 else ("eps", "energy"):
            none = [getattr(alone(model, None), field) for model, _ in terms[:chosen]]
            pull = [3 * (getattr(alone(*term), field) - none[row]) for row, term in enumerate(terms[:chosen])]
            torch.testing.assert_close(getattr(point, field), formula(none, pull), rtol=1e-4, atol=1e-3)

    check(2, "product", lambda none, pull: none[0] + sum(pull))
    check(4, "product", lambda none, pull: sum(none[1:]) + sum(pull))
    check(3, "negation", lambda none, pull: 1.3 * (none[0] + pull[0] + pull[1]) - 0.3 * (none[2] + pull[2]))


@given(st.lists(st.integers(0, 50), min_size=2, max_size=6).filter(any), st.integers(1, 300), st.integers(0, 299))
def test_a_mixtures_samples_have_the_shares_however_a_job_is_cut(shares, count, cut):
    turns = mixture_turns(range(count), shares)
    assert (
        np.abs(np.bincount(turns, minlength=len(shares)) - count * np.array(shares) / sum(shares)).max()
        < len(shares) / 2 + 1e-9
    )
    assert all(shares[turn] for turn in turns)
    assert np.array_equal(mixture_turns(range(cut % count + 1), shares), turns[: cut % count + 1])


@given(st.integers(2, 300), st.data())
def test_respacing_keeps_both_ends_and_the_noise_of_each_level(count, data):
    wanted = data.draw(st.integers(2, count))
    kept, every = kept_levels(count, str(wanted)), levels_of(COSINE, count)
    assert (len(set(kept)), kept[0], kept[-1]) == (wanted, 0, count - 1)
    levels = levels_of(COSINE, count, str(wanted))
    assert [level.signal for level in levels] == [every[t].signal for t in kept]
    assert all(level.least_variance > 0 and level.posterior_variance < level.beta < 1 for level in levels)


def test_training_reaches_every_level_and_hides_its_share_of_labels(monkeypatch):
    model = tiny_model("model.label_dropout=0.05")
    monkeypatch.setattr(model, "losses", lambda *arguments: arguments)
    _, _, t, _, is_kept, _ = model(torch.zeros(10_000, 1, 1, 3, dtype=torch.uint8), None)
    assert set(t.tolist()) == set(range(100))
    assert float(is_kept.float().mean()) == pytest.approx(0.95, abs=0.01)


def gradient_of(model, run=None):
    torch.manual_seed(1)
    model.zero_grad()
    (run or model)(torch.randint(256, (4, 7, 7, 3), dtype=torch.uint8), torch.arange(4)[:, None] % 3)["loss"].backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("form", ["epsilon", "energy_dae"])
def test_checkpointing_changes_no_gradient_at_a_size_that_needs_padding(form):
    model = tiny_model(f"model.form={form}").train()
    saving = copy.deepcopy(model)
    saving.network.use_checkpoint = True
    torch.testing.assert_close(gradient_of(saving), gradient_of(model))


def test_an_energy_of_several_buckets_compiles_for_several_ranks(monkeypatch):
    config = FAMILY.resolve("demo", None, ["model.mlp.n_layers=1", "model.mlp.h_dim=400"])
    model, points = PlaneDenoiser(config, DataMetadata(FACTOR, [1])), torch.randn(4, 1, 2)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)

    def gradient(module):
        torch.manual_seed(1)
        model.zero_grad()
        module(points)["loss"].backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    expected = gradient(model)
    monkeypatch.setattr(compiling, "BUCKET_BYTES", 2**18)
    actual = gradient(compiling.compiled(model, in_buckets=True, backend="aot_eager"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_an_energy_trains_in_bfloat16():
    model = tiny_model()
    exact, rounded = gradient_of(model), gradient_of(model, torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()


def test_the_bound_is_the_posteriors_divergence_and_trains_only_the_variance(monkeypatch):
    model = tiny_model("model.form=epsilon", "model.learn_sigma=true")
    clean, noise, output = torch.rand(1, 3, 2, 2) - 0.5, torch.randn(1, 3, 2, 2), torch.randn(1, 6, 2, 2) / 2
    monkeypatch.setattr(model, "predict", lambda *_: output.requires_grad_())
    for t in (0, 1, 60):
        bound = model.losses(clean, noise, torch.tensor([t]), SPHERE, torch.tensor([True]))["bound"]
        level, (eps, value) = PLANE_LEVELS[t], output.detach().double().chunk(2, 1)
        noisy, share = level.signal**0.5 * clean.double() + level.sigma * noise, (value + 1) / 2
        of_clean, of_noisy = level.posterior_weights
        mean = of_clean * (noisy - level.sigma * eps) / level.signal**0.5 + of_noisy * noisy
        step = Normal(mean, (level.beta**share * level.least_variance ** (1 - share)).sqrt())
        if t:
            nats = kl_divergence(Normal(of_clean * clean + of_noisy * noisy, level.posterior_variance**0.5), step)
        else:
            nats = -(step.cdf(clean + 1 / 255) - step.cdf(clean - 1 / 255)).log()
        assert bound.item() == pytest.approx(100 * nats.mean().item() / 0.693147, rel=1e-3)
        (gradient,) = torch.autograd.grad(bound, output)
        assert not gradient[:, :3].any() and gradient[:, 3:].all()


@pytest.mark.parametrize(("shares", "right"), [([], 100), ([3, 1], 50)])
def test_a_mixtures_shares_ignore_the_offsets_of_its_energies(shares, right):
    model, config = Exact("left", "right"), FAMILY.resolve("demo", None, ["sample.operation=mixture"])
    model.shape, model.settings, unshifted = (2,), config.model, model.energy_terms
    model.energy_terms = lambda x, outputs: unshifted(x, outputs) + 100 * torch.rand(())
    sampler = ImageSampler(config, [Member(DataMetadata(FACTOR, [2], ["left", "right"]), model)], shares=shares)
    x = sampler.points(200, sampler.sampler)[:, 0]
    assert (np.abs(np.abs(x) - 0.2) < 0.15).mean() >= 0.98 and (x > 0).sum() == right
