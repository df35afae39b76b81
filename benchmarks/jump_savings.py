"""The `gamma` preset's training step and sampler vs. the plain way, in processor time on one thread.

genk8s embeds each diffusion timestep once, and the plain version once for each row. In sampling, genk8s runs the
network once for each distinct count, and the plain version once for each sample. The training step is
the median of 30, with the optimiser. The plain sampler is timed on 1,000 samples and multiplied by 100.
"""

import torch

from benchmarks._timing import medians, seconds
from genk8s_trainers.families.jump import FAMILY
from genk8s_trainers.families.jump.task import JumpTask
from tests.support.updating import configured_updater

SAMPLES, PLAIN_SAMPLES, ROUNDS = 100_000, 1000, 30
FITTING_STEPS = 200
CPU = torch.device("cpu")


def measure(folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = FAMILY.resolve("gamma")
    task = JumpTask(config, JumpTask.derive(config))
    model, x = task.build_model(), task.load_data().batch(torch.arange(1000).numpy(), None)["x"]
    updater = configured_updater(model, task.decays, config)

    def step(timesteps=config.diffusion.timesteps):
        model._model.timesteps = timesteps
        model.zero_grad()
        model(x).backward()
        updater.apply(0, 1.0)

    plain, ours = medians([lambda: step(None), step], ROUNDS, CPU)
    yield "A step of 1,000 rows", f"{ours * 1000:.1f} ms vs. {plain * 1000:.1f} ms ({plain / ours:.1f}x faster)"

    # The saving depends on how many counts are distinct, so the model must draw roughly the right values.
    for _ in range(FITTING_STEPS):
        step()
    with torch.no_grad():
        ours = seconds(lambda: model.eval().draw(SAMPLES), CPU)
        network, model._model.timesteps, model.process.shares_counts = model.network, None, False
        model.network = lambda y, t: network(y, t.expand(len(y)))
        # The plain way costs the same for every chunk, and all of them would take minutes.
        plain = seconds(lambda: model.draw(PLAIN_SAMPLES), CPU) * SAMPLES / PLAIN_SAMPLES
    yield f"{SAMPLES:,} samples", f"{ours:.1f} s vs. {plain:.0f} s ({plain / ours:.0f}x faster)"
