"""Our schedules, networks, losses, samplers and statistics against the original's outputs."""

import math

import numpy as np
import pytest
import torch
from scipy import sparse

from genk8s_trainers.config.merge import merge
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.schedules import lr_factor
from genk8s_trainers.families.jump import FAMILY, statistics
from genk8s_trainers.families.jump.builtin import density, draw
from genk8s_trainers.families.jump.config import JumpConfig
from genk8s_trainers.families.jump.data_config import SyntheticConfig
from genk8s_trainers.families.jump.datasets import tf_idf
from genk8s_trainers.families.jump.mlp import Mlp
from genk8s_trainers.families.jump.model import Model
from genk8s_trainers.families.jump.processes import Gaussian, Jumps, divergence
from genk8s_trainers.families.jump.schedules import checked_schedule
from genk8s_trainers.families.jump.task import JumpTask
from genk8s_trainers.families.jump.unet import Unet
from tests.families.jump.cases import case, network_settings, replay, schedule_of, variants
from tests.support.updating import configured_updater
from tests.support.vectors import shapes_file, shapes_of

PROCESSES = ("jump", "jump_self_cond", "gaussian", "gaussian_self_cond", "bits")


@pytest.mark.parametrize(("name", "variant"), variants("schedules", "schedules_continuous"))
def test_schedules(name, variant):
    vector = case(name)
    schedule = schedule_of(vector.config["variants"][variant])
    solved, settings = schedule.solved, schedule.settings
    found = {"lbd": solved.lbd, "beta_end": solved.end, "alpha_end": solved.end}
    if settings.is_jump:
        found["alpha"], found["delta"] = Jumps(schedule).alpha_and_delta(torch.arange(settings.timesteps))
    else:
        found |= Gaussian(schedule).tables()
    if settings.continuous:
        found["t"] = t = vector[f"{variant}/t"]
        if settings.is_jump:
            found["alpha_at_t"], found["delta_at_t"] = Jumps(schedule).alpha_and_delta(t)
        else:
            found["logsnr_at_t"] = schedule.curve(t, torch)
    for key in vector.names(f"{variant}/"):
        vector.check(f"{variant}/{key}", found[key])


@pytest.mark.parametrize("name", ["mlp", "mlp_continuous", "unet_res", "unet_conv", "unet_pool"])
def test_networks(name):
    vector, seen, model = case(name), {}, torch.nn.Module()
    kind = Mlp if name.startswith("mlp") else Unet
    model._model = kind(network_settings(vector.config["model"]), vector["x"].shape[1], vector["out"].shape[1])
    model.load_state_dict(vector.weights())
    for module in vector.names("act/"):
        model.get_submodule(module).register_forward_hook(lambda _, __, out, key=module: seen.__setitem__(key, out))
    out = model._model(vector["x"], vector["t"])
    out.square().mean().backward()
    vector.check("out", out)
    for module in vector.names("act/"):
        vector.check(f"act/{module}", seen[module][:1] if seen[module].ndim == 4 else seen[module])
    vector.check_gradients(model)


@pytest.mark.parametrize(("name", "variant"), variants(*PROCESSES, "jump_unet"))
def test_losses(name, variant, monkeypatch):
    vector, calls = case(name), []
    model = vector.model(vector["x0"].shape[1:], variant)
    if model.settings.is_jump:
        rates = replay(monkeypatch, [vector[f"{variant}/z"]], "poisson")
    else:
        rates = replay(monkeypatch, [vector[f"{variant}/noise"]], "randn_like")
    if model.settings.p_self_cond:
        replay(monkeypatch, [vector[f"{variant}/u"]], "rand")

    def network(y, t):
        calls.append((y, model.network(y, t)))
        return calls[-1][1]

    x = model.encode(vector["x0"])
    losses = model.process.losses(network, x, vector[f"{variant}/t"])
    losses.mean().backward()
    found = {"bits": x, "rate": rates[0], "net_in": calls[-1][0], "net_out": calls[-1][1]}
    found |= {"loss_per_sample": losses, "loss": losses.mean()}
    for key in vector.names(f"{variant}/"):
        if key not in ("t", "z", "noise", "u") and "/" not in key:
            vector.check(f"{variant}/{key}", found[key])
    vector.check_gradients(model, f"{variant}/")


@pytest.mark.parametrize(
    ("name", "variant"), [pair for pair in variants(*PROCESSES) if f"{pair[1]}/sample/x" in case(pair[0]).arrays]
)
@torch.no_grad()
def test_samplers(name, variant, monkeypatch):
    vector, prefix = case(name), f"{variant}/sample/"
    model, times = vector.model(vector["x0"].shape[1:], variant), iter(vector[f"{prefix}net_t"])
    is_jump = model.settings.is_jump
    if is_jump:
        rates = replay(monkeypatch, vector[f"{prefix}jump"], "poisson")
    else:
        replay(monkeypatch, [vector[f"{prefix}z_start"], *vector[f"{prefix}noise"]], "randn", "randn_like")
    # The original's continuous times are a step early, so they are an input here.
    chain = model.process.chain(lambda y, _: model.network(y, next(times)[None]), vector[f"{prefix}z"].shape[1:])
    predictions, states = (torch.stack(steps) for steps in zip(*chain, strict=True))
    vector.check(f"{prefix}pred", predictions)
    vector.check(f"{prefix}z", states * (model.process.schedule.solved.lbd if is_jump else 1))
    vector.check(f"{prefix}x", model.decode(states[-1]))
    if is_jump:
        vector.check(f"{prefix}rate", torch.stack(rates))
        vector.check(f"{prefix}x_pred", model.decode(predictions[-1]))


def test_four_updates_of_the_engine(monkeypatch):
    vector, preset = case("train_steps"), FAMILY.resolve("cifar10_ordinal_jump")
    trainer, model = vector.config["trainer"], vector.model((4,))
    settings = {f"optim.{key}": trainer[key] for key in ("lr", "beta1", "beta2", "weight_decay")}
    settings |= {"optim.clip_norm": trainer["grad_norm"], "schedule.warmup_steps": trainer["warmup"]}
    config = merge(JumpConfig, {"schedule": vars(preset.schedule), "ema": vars(preset.ema)}, settings)
    config.ema.decay = trainer["ema_decay"]
    updater = configured_updater(model, lambda *arguments: JumpTask.decays(None, *arguments), config)
    ema, losses = Ema(model, config.ema), []
    replay(monkeypatch, vector["z"], "poisson")
    for step in range(4):
        model.zero_grad()
        for part in (2 * step, 2 * step + 1):
            losses.append(model.process.losses(model.network, vector["x0"][part], vector["t"][part]).mean())
            (losses[-1] / 2).backward()
        updater.apply(step, lr_factor(config.schedule, step, 4, config.optim.lr))
        ema.update(step)
    vector.check("loss", torch.stack(losses))
    for name in vector.names("param/"):
        vector.check(f"param/{name}", model.get_parameter(name))
        vector.check(f"ema/{name}", ema.tensors[name])


def test_weights_and_statistics_of_documents():
    vector = case("data_eval")
    counts, drawn = (sparse.csr_array(vector.arrays[key]) for key in ("counts", "generated"))
    vector.check("tfidf", tf_idf(counts).toarray())
    found = statistics.statistics("documents", counts, drawn)
    found |= statistics.compared("deg", statistics.sums(counts > 0, 0), statistics.sums(drawn > 0, 0))
    for key in vector.arrays:
        if key.startswith(("avg_", "emd_")):
            vector.check(key, found[key])
    a, b = (sparse.csr_array(vector.arrays[key][:, None]) for key in ("w1/a", "w1/b"))
    vector.check("w1/out", statistics.statistics("table", a, b)["w1"])
    vector.check("div/out", divergence(vector["div/a"], vector["div/b"]))


@pytest.mark.parametrize("name", case("data_eval").config["datasets"])
def test_distributions(name):
    vector = case("data_eval")
    settings = SyntheticConfig(**vector.config["datasets"][name])
    values = draw(name, settings)
    vector.check(f"{name}/head", values[:16])
    vector.check(f"{name}/mean", values.mean())
    vector.check(f"{name}/density", density(name, settings)(vector.arrays[f"{name}/at"]))


def model_of(preset, shape, signal_stat=1.0):
    config = FAMILY.resolve(preset)
    with torch.device("meta"):
        return Model(config.model, checked_schedule(config.diffusion, signal_stat), shape)


def test_the_main_preset_has_the_originals_tensors_and_schedule():
    model = model_of("main", (3, 32, 32), FAMILY.resolve("main").stated_signal("cifar10"))
    assert shapes_of(model.state_dict()) == shapes_file("jump", "cifar10")
    solved = model.process.schedule.solved
    assert (solved.lbd, solved.end) == pytest.approx((46528.234, 0.084485), rel=1e-5)


@pytest.mark.parametrize(
    ("preset", "width", "parameters"),
    [("gamma", 1, 626_689), ("20news_bow", 8934, 2_922_470), ("nips_tfidf", 12038, 3_720_198)],
)
def test_sizes_of_the_presets(preset, width, parameters):
    assert sum(math.prod(shape) for shape in shapes_of(model_of(preset, (width,)).state_dict()).values()) == parameters


@pytest.mark.parametrize(
    ("preset", "mean", "end"),
    [
        ("poisson", 10.82431, 0.533253),
        ("nbinom", 22.45924, 0.551191),
        ("bnb", 3.08909, 0.501477),
        ("gamma", 10.009086, 0.531304),
        ("fstudent", 1.414796, 0.481064),
        ("fcauchy", 12.873526, 0.537551),
        ("beta_0.5_0.5", 0.501440, 0.513898),
        ("beta_1_1", 0.500294, 0.513840),
        ("beta_2_2", 0.499842, 0.513817),
    ],
)
def test_presets_solve_the_originals_schedules(preset, mean, end):
    config = FAMILY.resolve(preset)
    solved = JumpTask(config, JumpTask.derive(config)).schedule.solved
    np.testing.assert_allclose((solved.signal_stat, solved.end), (mean, end), rtol=1e-5)
