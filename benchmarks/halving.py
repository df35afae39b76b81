"""Successive halving vs. the full sweep, on three grids of 16 trials.

Both sweeps run through `genk8s sweep` in exact mode, with the default rungs. Each grid has four rates, a factor of
about 3 apart, and four values of a second setting. No grid was changed or dropped after its result was seen.
"""

import json

from tests.support.programs import genk8s

GRIDS = {
    "jump's demo, 400 steps, by `eval/loss`": "jump --metric eval/loss train.steps=400 eval.count=0"
    " preview.every_steps=0"
    " --vary optim.lr=0.0003,0.001,0.003,0.01 --vary model.base_dim=16,32,64,128",
    "randar's `tiny`, 160 steps, by `loss`": "randar --preset tiny --metric loss train.steps=160 preview.every_steps=0"
    " --vary optim.lr=0.001,0.003,0.01,0.03 --vary optim.beta1=0,0.5,0.9,0.98",
    "ebm's `tiny`, 160 steps, by `loss`": "ebm --preset tiny --metric loss train.steps=160 preview.every_steps=0"
    " --vary optim.lr=0.001,0.003,0.01,0.03 --vary optim.beta2=0.5,0.9,0.99,0.999",
}


def measure(folder):
    def inspect(location):
        return json.loads(genk8s("inspect", location, "--json").stdout)

    for number, (name, words) in enumerate(GRIDS.items()):
        places = folder / f"full-{number}", folder / f"halving-{number}"
        for place, flags in zip(places, ([], ["--halving"]), strict=True):
            genk8s("sweep", *words.split(), "train.exact=true", "train.threads=1", *flags, "--out", place)
        full, halved = map(inspect, places)
        rank = [trial["trial"] for trial in full["trials"]].index(halved["best"]["trial"])
        straight, promoted = full["trials"][rank], halved["best"]
        is_same = inspect(straight["run"])["weights_sha256"] == inspect(promoted["run"])["weights_sha256"]
        found = f"number {rank + 1}, with {promoted['value']:.3g} against {full['best']['value']:.3g}"
        share = f"{halved['steps'] / full['steps']:.0%} of the steps"
        yield (
            name,
            f"Picks {found if rank else 'the winner'}, in {share}; {'the same' if is_same else 'another'} SHA-256",
        )
