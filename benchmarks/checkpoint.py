"""Saving 0.5 GiB of weights and Adam moments to MinIO: how long training stalls, and how long until it is durable.

One process saves from host memory. `torch.distributed.checkpoint.async_save` writes through `s3torchconnector` with 4
threads. It gets one `DefaultStager` for all saves, so that, like genk8s, it copies into buffers that exist already. The
plain copy goes into such buffers too, and stores nothing. There are 4 turns in shuffled order, after one to warm up.
"""

import functools
import os
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from s3torchconnector import S3ClientConfig
from s3torchconnector.dcp import S3StorageWriter
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks._turns import comparison, take_turns
from genk8s_trainers.checkpoints.save import Writer
from genk8s_trainers.config import Config
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.orders import Orders
from genk8s_trainers.engine.save_stats import SaveStats
from genk8s_trainers.engine.saver import Saver
from genk8s_trainers.engine.state import State
from genk8s_trainers.engine.updater import Updaters
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import DataOrigin
from tests.support.minio import start_minio
from tests.support.toy import Toy

TURNS = 4
LAYERS, WIDTH = 43, 1024
"""With Adam's two moments, 516 MiB."""


def measure(folder):
    warnings.filterwarnings("ignore", module="torch.distributed")
    model, config = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))), Config()
    state = State(Layout(model), Updaters(Toy(config, {}), Layout(model)), Ema(model, config.ema), {})
    tensors = {f"{group}.{name}": tensor for group, named in state.groups.items() for name, tensor in named.items()}
    for tensor in state.groups["optimizer"].values():
        tensor.uniform_()
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    # Pinned memory and copies in the background are for GPUs, and shared memory is for saving from another process.
    staging = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    stager = DefaultStager(staging)

    with start_minio(folder) as minio:
        os.environ.update(minio.environment)
        bucket, client = minio.new_bucket(), minio.client()
        name = bucket.removeprefix("s3://")
        saver = Saver(
            Writer(Run(f"{bucket}/ours"), 1, config, None, None, DataOrigin(1), 0),
            state,
            World.alone(torch.device("cpu")),
            SaveStats(),
            Orders.for_attempt(1).attempt,
        )

        def plain_copy():
            for key, tensor in tensors.items():
                copies[key].copy_(tensor)
            return lambda: None

        def ours():
            state.step += 1
            saver.save()
            return saver.make_durable

        def peer():
            options = {"s3client_config": S3ClientConfig(force_path_style=True), "thread_count": 4}
            writer = S3StorageWriter("us-east-1", f"{bucket}/peer/{state.step}", **options)
            return dcp.async_save(tensors, storage_writer=writer, async_stager=stager, no_dist=True).result

        def save_then_upload():
            torch.save(tensors, folder / "state.pt")
            client.upload_file(str(folder / "state.pt"), name, "plain/state.pt")
            return lambda: None

        def seconds(save):
            """`save` returns when training could go on, and what it returns waits until the save is durable."""
            os.sync()
            begun = time.perf_counter()
            wait = save()
            stall = time.perf_counter() - begun
            wait()
            durable = time.perf_counter() - begun
            for item in client.list_objects_v2(Bucket=name).get("Contents", []):
                client.delete_object(Bucket=name, Key=item["Key"])
            return {"Stall": stall, "Until durable": durable}

        peers = {"`async_save`": peer, "`torch.save` and upload": save_then_upload}
        saves = {"genk8s": ours, "a plain copy": plain_copy, **peers}
        turns = take_turns({label: functools.partial(seconds, save) for label, save in saves.items()}, 1 + TURNS)

    for kind, others in (("Stall", ["a plain copy", *peers]), ("Until durable", peers)):
        times = {label: [turn[kind] for turn in found[1:]] for label, found in turns.items()}
        for other in others:
            yield comparison(f"{kind}, vs. {other}", times["genk8s"], times[other])
