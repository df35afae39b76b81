"""Many runs at little cost: copies of a stored one, each with its own settings and a made-up history."""

import json
import math
import random
import shutil

from tests.support.programs import ROOT


def write_run(folder, rows, settings=None):
    shutil.copytree(ROOT / "tests/stored/toy-run-v2", folder)
    attempt = folder / "attempts/000001"
    claim = json.loads((attempt / "claim.json").read_text())
    for key, value in (settings or {}).items():
        section, name = key.split(".")
        claim["config"][section][name] = value
    (attempt / "claim.json").write_text(json.dumps(claim))
    (attempt / "history/000000.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def write_study(top, count, steps=2000):
    """Runs whose loss is lowest near a rate of 0.003. Those with a rate above 0.05 blow up."""
    rng = random.Random(0)
    for number in range(count):
        lr, name = 10 ** rng.uniform(-4.5, -1), rng.choice(["adamw", "sgd", "radam"])
        floor = 0.05 + 0.1 * math.log10(lr / 0.003) ** 2 + 0.1 * (name == "sgd")
        rows = []
        for step in range(10, steps + 1, 10):
            loss = floor + 2 * math.exp(-step / steps * 40 * lr**0.25)
            loss = (
                loss
                if lr < 0.05 or step < steps / 2
                else 10 ** (step / steps * 30 - 15)
                if step < 0.8 * steps
                else None
            )
            rows.append({"step": step, "loss": loss and loss * rng.lognormvariate(0, 0.15), "lr": lr})
            rows[-1] |= {"eval/loss": loss and 1.1 * loss} if step % (steps // 10) == 0 else {}
        settings = {"optim.lr": lr, "optim.name": name, "train.global_batch": rng.choice([16, 64, 256])}
        write_run(top / f"trials/{number:03d}", rows, settings)
