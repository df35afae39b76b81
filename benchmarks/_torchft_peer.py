"""The toy under torchft, a replica to a node. Arguments: the lighthouse's address, and `lighthouse` or a shard."""

import itertools
import socket
import sys
import threading
import types
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from benchmarks._jobs import GLOBAL_BATCH, MICRO_BATCH, NODES
from tests.support.toy import Points, Regressor

_HOST = "127.0.0.1"
_HEARTBEAT = timedelta(milliseconds=20)
_LIGHTHOUSE_TIMINGS = {"heartbeat_timeout_ms": 200, "join_timeout_ms": 200, "quorum_tick_ms": 10}
_COLLECTIVE_TIMEOUT = timedelta(seconds=1)


def _import_torchft():
    # Its telemetry needs an older OpenTelemetry than wandb allows. It is off by default, so it is left out.
    sys.modules["torchft.otel"] = types.SimpleNamespace(setup_logger=lambda name: None)
    import torchft.checkpointing.pg_transport
    import torchft.coordination

    # Its manager has no option for this, and would listen on every interface.
    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **options: server(**options | {"bind": f"{_HOST}:0"})
    return torchft


def _store():
    listener = socket.create_server((_HOST, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(_HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _train(torchft, lighthouse, shard):
    torch.manual_seed(0)
    model, points, store = Regressor(16, torch.randn(4)), Points(100), _store()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=0.01, fused=True)

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    group = torchft.ProcessGroupGloo(_COLLECTIVE_TIMEOUT)
    transport = torchft.checkpointing.pg_transport.PGTransport(group, _COLLECTIVE_TIMEOUT, torch.device("cpu"))
    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=NODES - 1,
        rank=0,
        world_size=1,
        store_addr=_HOST,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"shard{shard}",
        hostname=_HOST,
        heartbeat_interval=_HEARTBEAT,
        checkpoint_transport=transport,
        init_sync=False,
    )
    share, place = GLOBAL_BATCH // NODES, None
    for turn in itertools.count():
        manager.start_quorum()
        optimizer.zero_grad()
        # The batch follows the committed step, so a broken step drops none of the survivors' samples.
        first = manager.current_step() * GLOBAL_BATCH + shard * share
        for indices in (np.arange(first, first + share) % len(points)).reshape(-1, MICRO_BATCH):
            loss = model(**points.batch(indices, np.random.default_rng(turn)))["loss"]
            (loss * MICRO_BATCH / share).backward()
        gradient = torch.nn.utils.parameters_to_vector(parameter.grad for parameter in trainable)
        manager.allreduce(gradient).wait()
        if not manager.should_commit():
            continue
        torch.nn.utils.vector_to_parameters(gradient, [parameter.grad for parameter in trainable])
        optimizer.step()
        # These are the two lines of genk8s that the benchmarks read.
        before, place = place, (manager.participating_rank(), manager.num_participants())
        if place != before and place[0] is not None:
            print(f"Rank {place[0]} of {place[1]} trains on cpu", flush=True)
        if place[0] == 0:
            print(f"step {manager.current_step()}/0  loss {loss.item():.4g}", flush=True)


def main(lighthouse, role):
    torchft = _import_torchft()
    if role == "lighthouse":
        server = torchft.coordination.LighthouseServer(lighthouse, NODES - 1, **_LIGHTHOUSE_TIMINGS)
        print(server.address(), flush=True)
        threading.Event().wait()
    _train(torchft, lighthouse, int(role))


if __name__ == "__main__":
    main(*sys.argv[1:])
