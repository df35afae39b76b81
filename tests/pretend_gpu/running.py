"""Takes every case through a run's life on the pretend GPU, in the current folder, and writes what each gave."""

import dataclasses
import json
import traceback
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.gpu.measuring import Row, measure
from genk8s_trainers.hardware.check import EFFORTS, check_node
from genk8s_trainers.hardware.checksums import digests_of, quick_checksum
from genk8s_trainers.hardware.driver import Driver, Version
from genk8s_trainers.runs import Run
from tests.pretend_gpu.cases import CASES, MISTAKES, Case
from tests.pretend_gpu.device import pretending
from tests.support.programs import invoke
from tests.support.text_encoder import write_text_encoder
from tests.support.training import train, weights_of

PLANTED = f"{Path(__file__).with_name('planted.py')}:Planted"
_SMALL = (
    *("train.steps=2", "train.global_batch=4", "train.micro_batch=2", "log.every_steps=1"),
    *("train.device=cuda", "train.channels_last=true", "ema.decay=0.9", "preview.count=2", "preview.every_steps=0"),
    *("eval.count=4", "eval.held_out_count=4", "eval.batch=4", "eval.encoder=./encoder", "eval.resolution=14"),
)


def write_inputs():
    Image.radial_gradient("L").resize((16, 16)).convert("RGB").save("input.png")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 14}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained("encoder")
    write_text_encoder("t5")


def command(*words):
    result = invoke(*words)
    assert result.exit_code == 0, result.output
    return result.stdout


def live(name, case):
    settings, family = (*_SMALL, *case.settings.split()), {"family": case.family, "preset": case.preset}
    train(name, *settings, "train.stop_at=1", **family)
    resumed = train(name, *settings, "train.stop_at=null", "preview.every_steps=2", **family)
    # Training goes on after a preview has failed.
    assert not (errors := resumed.recorder.status().evaluation_errors), errors
    found = {"devices": sorted({str(parameter.device) for parameter in resumed.training.model.parameters()})}
    found["losses"] = [row["loss"] for row in Run(name).history() if "loss" in row]
    found["previews"] = [path.name for path in Path(name, "previews").rglob("*.*")]
    if "train.exact=true" in settings:
        train(f"{name}-undisturbed", *settings, **family)
        found["weights"] = [weights_of(name), weights_of(f"{name}-undisturbed")]
    own = ("--family", case.family) if case.family == PLANTED else ()
    found["scores"] = json.loads(command("eval", name, *own, "--json"))["scores"]
    found["samples"] = []
    for number, draw in enumerate(case.draws):
        out = Path(f"{name}-samples-{number}")
        command("sample", name, *own, "--count", 2, "--out", out, *draw.split())
        found["samples"].append([path.name for path in out.glob("[!.]*")])
    return found


def basics():
    layer = torch.nn.Linear(2, 2).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        product = layer(torch.ones(1, 2, device="cuda"))
        types = [str(product.dtype), str(product.softmax(1).dtype)]
    return {"types": types, "is_idle": torch.cuda.current_stream(product.device).record_event().query()}


def node_checks():
    class Pretended(Driver):
        defect = None

        def version(self):
            return Version("580.1", 13)

        def defect_of(self, device):
            return self.defect

    EFFORTS["cuda"], driver = EFFORTS["cuda"]._replace(memory_bytes=64, matrix_rows=16, products=2), Pretended()
    found = [check_node(1, 1, driver), check_node(2, 1, driver)]
    driver.defect = "has bad memory"
    return [dataclasses.asdict(check) for check in (*found, check_node(1, 1, driver))]


def checksums():
    """Whether the device's are the CPU's."""
    tensors = {"large": torch.randn(40, 40), "half": torch.randn(3).half(), "count": torch.tensor(3)}
    moved = {name: tensor.cuda() for name, tensor in tensors.items()}
    quick = [quick_checksum(each.values(), each["large"].device).tolist() for each in (tensors, moved)]
    return [quick[0] == quick[1], digests_of(tensors) == digests_of(moved)]


def measured_row():
    settings = ["train.device=cuda", "train.precision=bf16"]
    return dataclasses.asdict(measure(Row("randar", "tiny", compile=False, channels_last=False), settings, seconds=0))


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return {"error": traceback.format_exc()}


def main():
    write_inputs()
    planted = {f"planted-{place}": Case(PLANTED, f"mistake={place}", preset="demo") for place in ("none", *MISTAKES)}
    with pretending():
        outcomes = {name: outcome(live, name, case) for name, case in (CASES | planted).items()}
        outcomes |= {"basics": outcome(basics), "row": outcome(measured_row)}
        outcomes |= {"checks": outcome(node_checks), "checksums": outcome(checksums)}
    Path("outcomes.json").write_text(json.dumps(outcomes))
