"""One compilation serves every size of a job, and does not delay the sums."""

import pytest
import torch
from torch import nn

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine import compiling
from tests.support.stepping import stepping


class Chain(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(16, 16) for _ in range(3)))

    def forward(self, rows):
        return super().forward(rows).square().mean()


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are compiled, by a backend that builds no kernels."""
    compiled, original, lookup = [], compiling.compiled, torch._dynamo.lookup_backend

    def backend(graph, inputs):
        compiled.append(graph)
        return lookup("aot_eager")(graph, inputs)

    monkeypatch.setattr(compiling, "compiled", lambda *given, **more: original(*given, backend=backend, **more))
    torch.compiler.reset()
    return compiled


def test_a_resize_that_changes_the_micro_batch_compiles_nothing(graphs):
    model = compiling.compiled_for_job(Chain(), TrainConfig(global_batch=24, micro_batch=24), (2, 3, 4))
    for size in (6, 12, 8):
        model(torch.ones(size, 16)).backward()
    assert len(graphs) == 1


def test_the_graph_is_cut_so_that_the_last_layers_gradients_come_first(graphs, monkeypatch):
    monkeypatch.setattr(compiling, "BUCKET_BYTES", 1024)
    model, rows = Chain(), torch.randn(8, 16)
    expected = torch.autograd.grad(model(rows), list(model.parameters()))
    compiling.compiled_for_job(model, TrainConfig(global_batch=24, micro_batch=24), (2, 3))(rows).backward()
    assert len(graphs) == 3
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))


@pytest.mark.parametrize("overrides", [(), ("train.shard=true",)])
def test_compiled_and_checkpointed_blocks_learn_the_same(graphs, tmp_path, overrides):
    def weights(name, *more):
        with stepping(tmp_path / name, "randar", "tiny", "train.device=cpu", "model.n_layer=2", *overrides, *more) as (
            loop,
            step,
        ):
            step(), step()
            return loop.training.model.state_dict()

    plain = weights("plain")
    torch.testing.assert_close(weights("fast", "train.compile=true", "train.checkpoint_activations=true"), plain)
    assert graphs
