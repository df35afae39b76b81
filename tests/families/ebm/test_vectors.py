import pytest
import torch

from genk8s_trainers.families.ebm import FAMILY
from genk8s_trainers.families.ebm.annealing import clean_guess, reverse_step
from genk8s_trainers.families.ebm.composition import Composition, Point, Term
from genk8s_trainers.families.ebm.mcmc import Chains
from genk8s_trainers.families.ebm.metadata import DataMetadata
from genk8s_trainers.families.ebm.model import ImageDenoiser
from genk8s_trainers.families.ebm.schedule import levels_of
from tests.families.ebm.cases import (
    COSINE,
    PLANE_LEVELS,
    EbmVector,
    image_model,
    plane_model,
    sampling,
)
from tests.support.vectors import shapes_file, shapes_of


@pytest.fixture
def feed(monkeypatch):
    """Makes the samplers draw these numbers, in order."""

    def use(normal, uniform=()):
        normal, uniform = iter(normal), iter(uniform)
        monkeypatch.setattr(torch, "randn_like", lambda _: next(normal))
        monkeypatch.setattr(torch, "rand_like", lambda _: next(uniform))

    return use


def test_schedules():
    vector = EbmVector("schedules")
    fields = {"betas": "beta", "timestep_map": "t", "alphas_cumprod": "signal"}
    for number, given in enumerate(vector.config["schedules"]):
        levels = levels_of(given["noise_schedule"], given["diffusion_steps"], given["timestep_respacing"])
        for name in vector.names(f"{number}."):
            vector.check(f"{number}.{name}", [getattr(level, fields.get(name, name)) for level in levels])


def test_reverse_steps():
    vector, levels = EbmVector("reverse_step"), levels_of(COSINE, 1000, "100")
    chosen, (eps, variance) = [levels[index] for index in vector["level"]], vector["model_output"].chunk(2, 1)
    points = [Point(x, noise, None, value) for x, noise, value in zip(vector["x"], eps, variance, strict=True)]
    rows = list(zip(points, chosen, vector["z"] * (vector["level"] > 0).view(-1, 1, 1, 1), strict=True))
    vector.check("network_t", [level.t for level in chosen])
    vector.check("pred_x0", torch.stack([clean_guess(point, level, True) for point, level, _ in rows]))
    for key, changes in {
        "fixed_large": {"variance": "fixed_large"},
        "fixed_large_noclip": {"variance": "fixed_large", "clip": False},
        "fixed_small": {"variance": "fixed_small"},
        "learned_range": {},
        "ddim_eta0": {"ddim_eta": 0.0},
        "ddim_eta0.5": {"ddim_eta": 0.5},
    }.items():
        settings = sampling(**changes)
        vector.check(key, torch.stack([reverse_step(*row, settings) for row in rows]))


def watch(vector, network):
    seen = vector.watch(network)
    network.middle_block.register_forward_pre_hook(lambda _, inputs: seen.update(emb=inputs[1]))
    network.register_forward_hook(lambda _, __, output: seen.update(f=output))
    return seen


def check_pass(vector, network, seen, loss):
    vector.check_activations({key: value[:, :2] for key, value in seen.items()})
    vector.check("emb", seen["emb"][:, ::4])
    vector.check("loss", loss)
    loss.backward()
    vector.check_gradients(network)
    vector.check("grad_norm_total", torch.stack([each.grad.norm() for each in network.parameters()]).norm())


@pytest.mark.parametrize(
    "name", ["unet_class", "unet_switches", "label_pos", "label_count", "label_rel", "energy_dae", "energy_l2"]
)
def test_unets(name):
    vector = EbmVector(name)
    model = image_model(vector)
    network, clean, noise, t = model.network, vector["x0"], vector["noise"], vector["t"]
    label = (vector["y"].view(len(t), -1), vector["mask"]) if "y" in vector.arrays else (None, None)
    vector.check("x_t", noisy := model.noisy(clean, noise, t))
    with torch.no_grad():
        vector.check("output", model.predict(lambda x, _: network(x, t, network.embed(*label)), noisy))
    seen = watch(vector, network)
    losses = model.losses(clean, noise, t, *label)
    if model.has_energy:
        vector.check("f", seen["f"])
        vector.check("energy", model.energy_terms(noisy, seen["f"]).sum((1, 2, 3)))
    check_pass(vector, network, seen, losses.get("mse", losses["loss"]))


def test_the_upsampler():
    vector = EbmVector("upsampler")
    model = image_model(vector)
    seen = watch(vector, model.network)
    losses = model.losses(vector["x0"], vector["noise"], vector["t"], None, None, vector["low_res"])
    vector.check("output", seen["f"])
    check_pass(vector, model.network, seen, losses["mse"])


def test_blender64_has_the_originals_tensors():
    with torch.device("meta"):
        network = ImageDenoiser(FAMILY.resolve("blender64"), DataMetadata("class", [3])).network
    assert list(shapes_of(network.state_dict()).items()) == list(shapes_file("ebm", "blender64")["weights"].items())
    assert sum(parameter.numel() for parameter in network.parameters()) == 125_121_667


@torch.no_grad()
def test_a_guided_product_of_labels(feed):
    vector = EbmVector("compose_image")
    model, level, x = image_model(vector), levels_of("linear", 100)[70], vector["x"]
    terms = [Term(model, label.view(1, 1)) for label in vector["labels"]]
    outputs = model.branches(x, level.t, [*(term.condition for term in terms), None])
    vector.check("energies", model.energy_terms(x, outputs).sum((1, 2, 3, 4)))
    first = Composition(terms[:1], sampling())(x, level)
    vector.check("logp_first_label", -first.energy[0] / level.sigma)
    vector.check("score_first_label", -first.eps / level.sigma)

    point = (target := Composition(terms, sampling()))(x, level)
    vector.check("eps", point.eps)
    vector.check("score", -point.eps / level.sigma)
    vector.check("reverse.x", reverse_step(point, level, vector["reverse.z"], sampling()))
    feed([*vector["ula.z"], vector["uhmc.z0"], *vector["uhmc.z"]])
    for sampler in ("ula", "uhmc"):
        chains = Chains(target, sampler, sampling(moves=vector.config[sampler]["steps"]))
        vector.check(f"{sampler}.x", chains.run(point, level).x)


@torch.no_grad()
def test_compositions_of_2d_models():
    vector = EbmVector("toy_model")
    model, levels = plane_model(vector), [PLANE_LEVELS[t] for t in vector["t"]]
    a, b = Term(model, 0), Term(model, 1)
    vector.check("a.f", model.network["a"](vector["x"], vector["t"]))
    for name, terms in {"a": [a], "b": [b], "mixture": [a, b], "negation": [a, b], "product": [a, b]}.items():
        settings = sampling(f"notebook_{name if len(terms) > 1 else 'product'}", clip=False)
        points = [Composition(terms, settings)(x[None], level) for x, level in zip(vector["x"], levels, strict=True)]
        vector.check(f"{name}.energy", energy := torch.cat([point.energy for point in points]))
        vector.check(f"{name}.eps", eps := torch.cat([point.eps for point in points]))
    sigma = torch.tensor([level.sigma for level in levels])
    vector.check("product.logp", -energy / sigma)
    vector.check("product.score", -eps / sigma[:, None])
    rows = zip(points, levels, vector["noise"], strict=True)
    vector.check("product.reverse", torch.cat([reverse_step(*row, settings) for row in rows]))


@pytest.mark.parametrize(("name", "form"), [("epsilon", "epsilon"), ("energy", "energy_dae")])
def test_the_losses_of_a_2d_model(name, form):
    vector = EbmVector("toy_model")
    model = plane_model(vector, form, "a")
    loss = model.losses(vector["x"][:, None], vector["noise"][:, None], vector["t"])["loss"]
    vector.check(f"loss_{name}", loss)
    loss.backward()
    for tensor in vector.names(f"grad_norm_{name}."):
        vector.check(f"grad_norm_{name}.{tensor}", model.network.get_parameter(tensor).grad.norm())


@pytest.mark.parametrize("name", ["ula", "mala", "uhmc", "hmc", "hmc_one"])
@torch.no_grad()
def test_mcmc_on_2d_models(name, feed):
    vector = EbmVector("toy_mcmc")
    model, given = plane_model(vector), dict(vector.config["runs"][name])
    levels, x = [PLANE_LEVELS[t] for t in given.pop("levels")], vector[f"{name}.x_start"]
    settings = sampling("notebook_product", moves=given.pop("steps_per_level"), **given)
    target = Composition([Term(model, 0), Term(model, 1)], settings)
    chains, is_adjusted = Chains(target, name.removesuffix("_one"), settings), f"{name}.u" in vector.arrays
    first = [vector[f"{name}.z0"]] if "hmc" in name else []
    feed([*first, *vector[f"{name}.z"]], vector[f"{name}.u"] if is_adjusted else ())
    for level in levels:
        x = chains.run(target(x, level), level).x
    vector.check(f"{name}.x", x)
    if is_adjusted:
        vector.check(f"{name}.accept_rate", [float(row.rate) for row in chains.acceptance])
