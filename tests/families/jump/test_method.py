"""What no vector holds: the savings, the refusals, and where the original went wrong."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump import FAMILY
from genk8s_trainers.families.jump.builtin import draw
from genk8s_trainers.families.jump.data_config import SyntheticConfig
from genk8s_trainers.families.jump.diffusion_config import DiffusionConfig
from genk8s_trainers.families.jump.model import Model
from genk8s_trainers.families.jump.processes import Gaussian, Jumps
from genk8s_trainers.families.jump.schedules import NAMES, checked_schedule
from genk8s_trainers.families.jump.statistics import statistics


def small(*overrides, shape=(1,)):
    torch.manual_seed(0)
    config = FAMILY.resolve("tiny", None, overrides)
    return Model(config.model, checked_schedule(config.diffusion, 1.0), shape)


def test_the_times_path_once_a_step_gives_the_plain_loss_and_gradients():
    model, x, results = small(shape=(3,)), torch.rand(64, 3), []
    for timesteps in (10, None):
        torch.manual_seed(0)
        model.zero_grad()
        model._model.timesteps = timesteps
        (loss := model(x)).backward()
        results.append([loss, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results)


@torch.no_grad()
def test_sharing_counts_gives_the_plain_samples_from_fewer_rows():
    rows, samples = {True: [], False: []}, {}
    for shares in rows:
        model = small()
        model.process.shares_counts = shares
        model._model.register_forward_hook(lambda _, __, out, seen=rows[shares]: seen.append(len(out)))
        (samples[shares],) = model.draw(500)
    torch.testing.assert_close(samples[True], samples[False])
    assert 10 * sum(rows[True]) < sum(rows[False])


def test_a_perfect_network_draws_the_gamma_distribution():
    torch.manual_seed(0)
    real = draw("gamma", SyntheticConfig())
    process = Jumps(checked_schedule(DiffusionConfig(), real.mean()))
    *_, (_, samples) = process.chain(lambda z, t: (1 + z) / (0.1 + 10 * process.alphas[t + 1].float()), (50_000, 1))
    assert 0.1 < stats.wasserstein_distance(real, samples.ravel()) < 0.35


@given(
    st.sampled_from([(*kind, name) for kind, names in NAMES.items() for name in names]),
    st.sampled_from([2, 10, 100]),
    st.floats(1e-4, 1e4),
    st.sampled_from([None, 10.0]),
)
def test_a_schedule_is_refused_or_has_only_finite_steps_forward(kind, steps, mean, lbd):
    jumps, continuous, name = kind
    settings = DiffusionConfig("ordinal_jump" if jumps else "gaussian", 8, steps, continuous, name, lbd=lbd)
    try:
        schedule = checked_schedule(settings, mean)
    except UserError:
        return
    tables = Jumps(schedule).alpha_and_delta(torch.arange(steps)) if jumps else Gaussian(schedule).tables().values()
    assert all(table.isfinite().all() and (table >= 0).all() for table in tables)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("decay_schedule=alpha_jsd", "does not work for ordinal_jump in discrete"),
        ("decay_schedule=alpha_linear continuous=true", "continuous time"),
        ("decay_schedule=alpha_cosine type=gaussian", "does not work for gaussian"),
        ("decay_schedule=beta_jsd z_rescale=true", "no signal at all"),
        ("decay_schedule=alpha_linear alpha_start=0.1 alpha_end=0.5", "rises"),
        ("decay_schedule=alpha_cosine_improved lbd=null", r"ends at a log-SNR of \+2.4"),
        ("decay_schedule=logsnr_linear signal_stat=1", "more than the whole signal"),
        ("decay_schedule=beta_sigmoid beta_start=0", "not defined"),
        ("timesteps=5 lbd=null", "No beta_end reaches"),
        ("loss_type=mse", "has no loss mse"),
        ("type=gaussian pred_type=eps_anscombe", "jumps only"),
        ("clip_min=1 clip_max=1", "no range"),
    ],
)
def test_a_process_that_cannot_work_is_refused_with_the_config(overrides, words):
    with pytest.raises(UserError, match=words):
        FAMILY.resolve("gamma", None, [f"diffusion.{override}" for override in overrides.split()])


@pytest.mark.parametrize(
    ("preset", "overrides", "words"),
    [
        ("gamma", "diffusion.type=gaussian model.transform=log", "not defined below 0"),
        ("gamma", "data.builtin=norm", "below 0"),
        ("gamma", "train.precision=fp16", "bf16"),
        ("poisson", "data.synthetic.mus=1,2,3", "a weight for each"),
        ("main", "diffusion.type=bit_jump", "out_type=raw"),
        ("main", "data.out_type=norm", "below 0"),
        ("main", "model.resample_with_conv=true", "exclude"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(preset, overrides, words):
    with pytest.raises(UserError, match=words):
        FAMILY.resolve(preset, None, overrides.split())


def test_a_gaussian_schedule_ends_where_it_was_asked_to():
    schedule = checked_schedule(DiffusionConfig("gaussian", logsnr_end=-12), 1.0)
    assert schedule.last_logsnr == pytest.approx(-12, abs=0.05)


def test_the_sampler_tells_the_network_the_time_of_its_state():
    times = []
    process = small("diffusion.continuous=true").process
    list(process.chain(lambda y, t: times.append(t.item()) or y, (1, 1)))
    assert times == pytest.approx(np.arange(10, 0, -1) / 10)


@pytest.mark.parametrize("kind", ["bit_jump", "bit_gaussian"])
@pytest.mark.parametrize("shape", [(3,), (2, 4, 4)])
def test_bits_and_self_conditioning_fit_both_networks(kind, shape):
    overrides = [
        f"diffusion.type={kind}",
        "diffusion.num_bits=3",
        "diffusion.p_self_cond=0.5",
        "model.ch_multipliers=1",
    ]
    model, x = small(*overrides, "diffusion.logsnr_end=-4", shape=shape), torch.randint(8, (5, *shape)).float()
    assert torch.equal(model.decode(model.encode(x)), x)
    with torch.autocast("cpu", torch.bfloat16, enabled=len(shape) == 1):
        loss = model(x)
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(parameter.grad is not None for parameter in model.parameters())
    with torch.no_grad():
        stages = torch.stack(model.draw(2, progress_every=5))
    assert stages.shape == (3, 2, *shape)
    assert set(stages.unique().tolist()) <= set(range(8))


@torch.no_grad()
def test_a_diverged_model_says_so():
    model = small()
    model._model.in_fc.bias.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        model.draw(3)


def test_degrees_do_not_depend_on_how_many_users_were_drawn():
    real = sparse.csr_array(np.array([[1.0, 0, 1], [1, 1, 0]]))
    scores = statistics("ratings", real, sparse.vstack([real] * 3, format="csr"))
    assert scores["emd_deg"] == scores["mean_gap"] == 0


@pytest.mark.parametrize(("trapezoid", "least", "most"), [(False, 0.015, 0.03), (True, 0, 0.005)])
def test_the_trapezoidal_rule_gives_the_modes_their_shares(trapezoid, least, most):
    """The data are 0 or 4, with equal chances, and the network is the true posterior mean."""
    torch.manual_seed(0)
    settings = DiffusionConfig(timesteps=100, decay_schedule="logsnr_linear", lbd=None, logsnr_start=6, logsnr_end=-7)
    settings.trapezoid = trapezoid
    process = Jumps(schedule := checked_schedule(settings, 2.0))

    def network(z, t):
        return torch.where(z > 0, 4, 4 * torch.sigmoid(-4 * schedule.solved.lbd * process.alphas[t + 1].float()))

    *_, (_, samples) = process.chain(network, (100_000, 1))
    assert least <= abs(float((samples > 0).float().mean()) - 0.5) < most


def test_a_ratio_of_one_is_the_mean_before_any_count_and_then_the_count_over_its_rate():
    process = Jumps(checked_schedule(FAMILY.resolve("demo").diffusion, 3.0))
    z, rates = torch.tensor([0.0, 99, 9999]), torch.tensor([1e-6, 0.01, 100])
    plain, raised = (process._to_data(torch.full_like(z, output), z, rates) for output in (0.0, 1.0))
    assert plain.tolist() == pytest.approx([3, 10_000, 100], rel=0.01)
    assert (raised / plain).log().tolist() == pytest.approx([1, 0.1, 0.01], rel=1e-3)
