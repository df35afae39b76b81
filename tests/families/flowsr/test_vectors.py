"""The outputs of the original's code. Those of PSNR and LPIPS are in tests/scoring."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from genk8s_trainers.config.merge import merge
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.schedules import lr_factor
from genk8s_trainers.families import RecordList
from genk8s_trainers.families.flowsr import FAMILY
from genk8s_trainers.families.flowsr.config import FlowConfig, FlowSrConfig, RestorationConfig
from genk8s_trainers.families.flowsr.datasets import Crops
from genk8s_trainers.families.flowsr.degrading import enlarged, mirrored, perturbed, shrunk
from genk8s_trainers.families.flowsr.losses import times_of
from genk8s_trainers.families.flowsr.model import Flow
from genk8s_trainers.families.flowsr.prepare import area_resized, records_of
from genk8s_trainers.families.flowsr.samplers import euler, rk45, solve
from genk8s_trainers.families.flowsr.task import FlowSrTask
from genk8s_trainers.families.flowsr.tiling import tiles
from genk8s_trainers.interop.upstream import Original
from genk8s_trainers.networks.pixels import as_images
from tests.support.lpips import write_lpips_files
from tests.support.updating import configured_updater
from tests.support.vectors import Vector, shapes_file, shapes_of

SECTIONS = {"img_size": "dataset", "num_classes": "dataset", "use_cond": "fm_model"}


def translated(theirs):
    """From the original's keys, as `import` reads them."""
    words = [f"{key}={'' if value is None else value}" for key, value in theirs.items()]
    original = Original(None, ["--overrides", *words], None)
    settings = FlowSrTask.import_settings(original)
    original.check_all_read()
    return merge(FlowSrConfig, settings)


def model_of(vector):
    network = {f"{SECTIONS.get(key, 'network')}.{key}": value for key, value in vector.config["network"].items()}
    model = Flow(translated(network | {key: value for key, value in vector.config.items() if "." in key}))
    assert [name for name, _ in model.named_parameters()] == list(vector.shapes)
    model.load_state_dict(vector.weights())
    return model


def check_gradients(vector, model):
    norms = {name: parameter.grad.norm() for name, parameter in model.named_parameters()}
    norms["all"] = torch.stack(list(norms.values())).norm()
    for name in vector.names("grad_norm/"):
        vector.check(f"grad_norm/{name}", norms[name])


@pytest.mark.parametrize("name", ["unet_cond", "unet_class", "unet_bare"])
def test_network(name):
    vector, seen = Vector("flowsr", name), {}
    model = model_of(vector)
    for module in vector.names("act/"):
        model.get_submodule(module).register_forward_hook(lambda _, __, out, key=module: seen.__setitem__(key, out))
    out = model.network(vector["x"], vector["timesteps"], vector["labels"] if "labels" in vector.arrays else None)
    vector.check("out", out)
    for module, value in seen.items():
        vector.check(f"act/{module}", value[:, :16] if module == "time_embed" else value[:, -2:, :4, :4])
    (loss := out.square().mean()).backward()
    vector.check("loss", loss)
    check_gradients(vector, model)


@pytest.mark.parametrize(
    ("preset", "parameters", "tensors"),
    [("ir_fm_DIV2K", 93_567_366, 362), ("ir_fm_ffhq", 93_563_910, 362), ("ir_fm_imagenet", 552_820_998, 566)],
)
def test_sizes_of_the_presets(preset, parameters, tensors):
    with torch.device("meta"):
        state = Flow(FAMILY.resolve(preset)).state_dict()
    assert (sum(tensor.numel() for tensor in state.values()), len(state)) == (parameters, tensors)
    if preset == "ir_fm_DIV2K":
        assert list(shapes_of(state).items()) == list(shapes_file("flowsr", "ffhq").items())


def test_training_step():
    vector = Vector("flowsr", "train_step")
    model = model_of(vector)
    clean = mirrored(vector["images"], vector["flip_x_bit"].bool(), vector["flip_y_bit"].bool(), vector["flip_y_u"])
    condition, start = model.ends(shrunk(clean, model.config.ir), vector["noise_y"], vector["noise_p"])
    times = times_of(vector["t_draw"], model.config.fm_model)
    (loss := model.loss(clean, condition, start, times, None)).backward()
    found = {"x1": clean, "cond": condition, "x0": start, "t": times, "loss": loss}
    for key, value in (found | {"pred": model.velocity(vector["xt"], times, condition)}).items():
        vector.check(key, value)
    check_gradients(vector, model)


def test_operators():
    vector = Vector("flowsr", "operators")
    for name, mode, scale in vector.config["operators"]:
        ir = RestorationConfig(name, mode.replace("none", "bicubic"), scale)
        vector.check(f"{name}/{mode}/{scale}/down", small := shrunk(vector["x"], ir))
        vector.check(f"{name}/{mode}/{scale}/up", enlarged(small, ir))
    model = Flow(FAMILY.resolve("tiny", None, ["ir.degradation=noise", "ir.sigma_y=0.05", "ir.sigma_pertubation=0.2"]))
    vector.check("gaussian/out", model.ends(vector["x"], vector["gaussian/noise"], vector["gaussian/noise"])[0])
    vector.check("gaussian_VP/out", perturbed(vector["x"], vector["gaussian_VP/noise"], model.config.ir))


def test_schedules():
    vector = Vector("flowsr", "schedules")
    draws = {"uniform": vector["uniform/draw"], "t0": torch.rand(8), "t1": torch.rand(8)}
    draws |= {"t0t1": (vector["t0t1/draw"] + 0.5) / 2, "4": (vector["4/draw"] + 0.5) / 4}
    for name, draw in draws.items():
        vector.check(f"{name}/t", times_of(draw.float(), FlowConfig(flow_t_schedule=name)))
    for number, case in enumerate(vector.config["lr"]):
        config = translated({f"optim.{key}": value for key, value in case.items()})
        factors = [lr_factor(config.schedule, step, 400_000, config.optim.lr) for step in vector["lr/steps"].tolist()]
        vector.check(f"lr/{number}", config.optim.lr * np.array(factors))


def loss_and_gradient(velocity, clean, start, times, *overrides):
    velocity = velocity.clone().requires_grad_()
    loss = Flow(FAMILY.resolve("tiny", None, overrides)).loss_of(velocity, clean, start, times)
    return loss, torch.autograd.grad(loss, velocity)[0].norm()


def test_losses():
    vector, keys = Vector("flowsr", "losses"), ("loss.type", "loss.weight_schedule", "loss.reduce_mean")
    tensors = vector["pred"], vector["target"], torch.zeros(()), vector["t"]
    cases = [[f"{key}={value}" for key, value in zip(keys, case, strict=True)] for case in vector.config["cases"]]
    losses, norms = zip(*(loss_and_gradient(*tensors, *case) for case in cases), strict=True)
    vector.check("loss", torch.stack(losses))
    vector.check("grad_norm", torch.stack(norms))


def test_perceptual_losses(tmp_path):
    vector = Vector("flowsr", "loss_lpips")
    write_lpips_files(tmp_path, "vgg", vector.weights())
    for kind in vector.config["loss_types"]:
        tensors = (vector[key] for key in ("pred", "x1", "x0", "t"))
        loss, norm = loss_and_gradient(*tensors, f"loss.type={kind}", f"lpips.folder={tmp_path}")
        vector.check(f"{kind}/loss", loss)
        vector.check(f"{kind}/grad_norm", norm)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RAdam", "SGD"])
def test_optimisers(name):
    vector = Vector("flowsr", "optim")
    theirs = {f"optim.{key}": value for key, value in vector.config.items() if key not in ("optimizers", "ema_rate")}
    config = translated(theirs | {"optim.optimizer": name, "network.ema_rate": vector.config["ema_rate"]})
    model = nn.ModuleDict({"a": nn.Linear(3, 4)})
    model.load_state_dict(vector.weights())
    updater, ema, rows = configured_updater(model, FlowSrTask(config, {}).decays, config), Ema(model, config.ema), []
    for step in range(8):
        for key, parameter in model.named_parameters():
            parameter.grad = vector[f"grad/{key}"][step].clone()
        updater.apply(step, lr_factor(config.schedule, step, 8, config.optim.lr))
        ema.update(step)
        kinds = {"param": model.state_dict(), "ema": ema.tensors}
        rows.append({f"{kind}/{key}": value.clone() for kind, state in kinds.items() for key, value in state.items()})
    for key in vector.names(f"{name}/"):
        vector.check(f"{name}/{key}", torch.stack([row[key] for row in rows]))


@torch.no_grad()
def test_samplers():
    vector = Vector("flowsr", "samplers")
    model, calls, draw = model_of(vector).eval(), [], vector["euler_sde/noise"].__getitem__

    def field(x, times, _):
        calls.append(999 * times[0])
        return model.velocity(x, times, vector["cond"])

    for name, run in vector.config["runs"].items():
        calls.clear()
        flow = FlowConfig(distilled=run.pop("use_one_step", False))
        if run.pop("reverse", False):
            out = euler(field, vector["x0"], flow.T, flow.eps, run["sample_N"], 0, draw)
        else:
            out = solve(field, vector["x0"], dataclasses.replace(model.config.sample, **run), flow, draw)
        vector.check(f"{name}/out", out)
        vector.check(f"{name}/nfe", len(calls))
        # The original's second-order samplers end with a call that changes nothing.
        wasted = [torch.tensor(999.0)] if "rho" in run else []
        vector.check(f"{name}/call_timesteps", torch.stack(calls + wasted))


@pytest.mark.parametrize("tolerance", [0.001, 1e-05])
def test_rk45(tolerance):
    vector, calls = Vector("flowsr", "rk45"), []

    def field(x, times, _):
        calls.append(float(times))
        return 3 * times * (vector["cond"] - x) + 2 * torch.sin(4 * x + 9 * times)

    # The original takes a whole batch as one state, so here it is one image.
    vector.check(f"{tolerance}/out", rk45(field, vector["x0"][None], 0.001, 1.0, tolerance)[0])
    vector.check(f"{tolerance}/nfe", len(calls))
    # An attempt looks at 1/5 of its step and at its end, which tells where it began.
    starts = [(5 * fifth - end) / 4 for fifth, end in zip(calls[2::6], calls[7::6], strict=True)]
    accepted = [start for start, later in zip(starts, [*starts[1:], 1], strict=True) if later - start > 1e-5]
    vector.check(f"{tolerance}/accepted_t", [*accepted, calls[-1]])


@pytest.mark.parametrize("case", ["once", "twice"])
def test_tiling(case):
    vector = Vector("flowsr", "tiling")
    start, condition, sample = vector[f"{case}/x0"], vector[f"{case}/cond"], FAMILY.resolve("demo").sample
    out = torch.full_like(start, torch.nan)
    for rows, columns in tiles(*start.shape[2:], vector.config["min_size"], vector.config["refield"]):
        window = np.s_[:, :, rows.seen, columns.seen]
        field = lambda x, *_: condition[window] - x.mean((2, 3), keepdim=True)  # noqa: B023, E731
        tile = solve(field, start[window], sample, FlowConfig(), None)
        out[:, :, rows.kept, columns.kept] = tile[:, :, rows.kept_of_seen, columns.kept_of_seen]
    vector.check(f"{case}/out", out)


@pytest.mark.parametrize("size", [0, 12])
def test_resizing_and_the_centre_crop(size):
    vector = Vector("flowsr", "data")
    pixels = vector.arrays["rgb_u8"]
    records = list(records_of(area_resized(pixels, size) if size else pixels, 0, is_whole=True))
    crops = Crops(RecordList(records, ""), 8, is_random=False, has_labels=False)
    vector.check(f"resize_{size}", as_images(crops.batch(np.array([0]), None)["pixels"])[0])
