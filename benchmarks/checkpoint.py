"""Saving 1,020 MiB of weights and Adam moments to MinIO: how long training stalls, and how long until it is durable.

One process saves, and each figure is the median of 5 rounds after a warm-up. The peer is
`torch.distributed.checkpoint.async_save` with `s3torchconnector`, 4 threads and its default staging.
"""

import itertools
import os
import statistics
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from s3torchconnector import S3ClientConfig
from s3torchconnector.dcp import S3StorageWriter
from torch import nn

from genk8s_trainers.checkpoints.saver import Saver
from genk8s_trainers.checkpoints.writing import Writer
from genk8s_trainers.config import Config
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.state import State
from genk8s_trainers.engine.updater import Updater
from genk8s_trainers.engine.world import World
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import Origin
from tests.support.minio import start_minio

ROUNDS = 5
LAYERS, WIDTH = 85, 1024
"""With Adam's two moments, 1,020 MiB."""


def measure(folder):
    warnings.filterwarnings("ignore", module="torch.distributed")
    model, config = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))), Config()
    state = State(model, Updater(model, lambda *_: True, config), Ema(model, config.ema), {})
    tensors = {f"{group}.{name}": tensor for group, named in state.groups.items() for name, tensor in named.items()}
    for tensor in state.groups["optimizer"].values():
        tensor.uniform_()
    copies = {name: tensor.clone() for name, tensor in tensors.items()}

    with start_minio(folder) as minio:
        os.environ.update(minio.environment)
        bucket, client = minio.new_bucket(), minio.client()
        name = bucket.removeprefix("s3://")
        saver = Saver(
            Writer(Run(f"{bucket}/ours"), 1, config, None, None, Origin(1), 0),
            state,
            World.alone(torch.device("cpu")),
            None,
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
            return dcp.async_save(tensors, storage_writer=writer, no_dist=True).result

        def save_then_upload():
            torch.save(tensors, folder / "state.pt")
            client.upload_file(str(folder / "state.pt"), name, "plain/state.pt")
            return lambda: None

        stalls, durable = {}, {}
        for _, way in itertools.product(range(1 + ROUNDS), (plain_copy, ours, peer, save_then_upload)):
            os.sync()
            begun = time.perf_counter()
            wait = way()
            stalls.setdefault(way, []).append(time.perf_counter() - begun)
            wait()
            durable.setdefault(way, []).append(time.perf_counter() - begun)
            for item in client.list_objects_v2(Bucket=name).get("Contents", []):
                client.delete_object(Bucket=name, Key=item["Key"])

    stall, total = ({way: statistics.median(times[1:]) for way, times in found.items()} for found in (stalls, durable))
    yield "Stall, genk8s", f"{stall[ours]:.3f} s"
    for label, way in (("a plain copy", plain_copy), ("async_save", peer), ("torch.save, upload", save_then_upload)):
        yield f"Stall, {label}", f"{stall[way]:.3f} s (genk8s {stall[ours] / stall[way]:.2f}x)"
    yield "Durable, genk8s", f"{total[ours]:.2f} s"
    for label, way in (("async_save", peer), ("torch.save, upload", save_then_upload)):
        yield f"Durable, {label}", f"{total[way]:.2f} s (genk8s {total[ours] / total[way]:.2f}x)"
