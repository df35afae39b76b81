"""Cutting a state into safetensors files, and holding one in memory."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.manifest import ShardFile, checksum

Groups = dict[str, dict[str, Tensor]]
"""Tensors by group and name. A file holds one group, so that sampling need not read the optimiser."""

_SMALLEST_SHARD, _LARGEST_SHARD = 16 * 2**20, 256 * 2**20
TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclasses.dataclass
class Shard:
    name: str
    group: str
    tensors: dict[str, Tensor]
    rank: int = 0

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def layout(self) -> tuple[object, ...]:
        """Shards with the same layout give the same file but for the values, so they can use the same buffer."""
        return self.name, *((name, tensor.dtype, tensor.shape) for name, tensor in self.tensors.items())


def cut_into_shards(groups: Groups, target: int = _SMALLEST_SHARD, prefix: str = "") -> list[Shard]:
    """Shards of at most `target` bytes, except that a tensor is never split."""
    shards: list[Shard] = []
    for group, tensors in groups.items():
        room = -1
        for name, tensor in tensors.items():
            if tensor.dtype not in TYPE_NAMES:
                raise UserError(f"A checkpoint cannot hold {name}, which is of type {tensor.dtype}. Use another type.")
            if tensor.nbytes > room:
                shards.append(Shard(f"{prefix}{group}-{len(shards):05d}.safetensors", group, {}))
                room = target
            shards[-1].tensors[name] = tensor
            room -= tensor.nbytes
    return shards


def plan_shards(groups: Groups, world_size: int, prefix: str = "") -> list[Shard]:
    """The same plan on every rank, with about as many bytes for each."""
    total = sum(tensor.nbytes for tensors in groups.values() for tensor in tensors.values())
    shards = cut_into_shards(groups, min(_LARGEST_SHARD, max(_SMALLEST_SHARD, total // world_size)), prefix)
    loads = [0] * world_size
    for shard in sorted(shards, key=lambda shard: -shard.bytes):
        shard.rank = loads.index(min(loads))
        loads[shard.rank] += shard.bytes
    return shards


class StagingBuffer:
    """A shard's safetensors file in memory, which is filled again for each save.

    Writing it through the safetensors library would make two more copies.
    """

    def __init__(self, shard: Shard, may_pin: bool = True) -> None:
        self.shard, self.layout = shard, shard.layout
        # The widest types come first, so that every tensor is aligned.
        ordered = sorted(shard.tensors.items(), key=lambda item: -item[1].element_size())
        header, end = {}, 0
        for name, tensor in ordered:
            start, end = end, end + tensor.nbytes
            header[name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % 64)
        head = len(text).to_bytes(8, "little") + text
        self._gpu = next((tensor.device for _, tensor in ordered if tensor.is_cuda), None)
        is_on_gpu = self._gpu is not None
        file = torch.zeros(len(head) + end, dtype=torch.uint8, pin_memory=is_on_gpu and may_pin)
        self.content = file.numpy().data
        self.content[: len(head)] = head
        pieces = file[len(head) :].split([tensor.nbytes for _, tensor in ordered])
        self._pieces = {name: piece for (name, _), piece in zip(ordered, pieces, strict=True)}
        self._views = {name: self._pieces[name].view(tensor.dtype).view(tensor.shape) for name, tensor in ordered}
        self._copied = torch.cuda.Event(blocking=True) if is_on_gpu else None

    def fill(self, tensors: Iterable[tuple[str, Tensor]] | None = None) -> None:
        """Copy these tensors, or else the shard's. On a GPU that is only queued, but runs before any later update."""
        for name, tensor in tensors or self.shard.tensors.items():
            self._views[name].copy_(tensor, non_blocking=True)
        if self._copied:
            # A rescue runs in another thread, whose current device may be a different GPU.
            self._copied.record(torch.cuda.current_stream(self._gpu))

    def wait_until_filled(self) -> None:
        if self._copied:
            self._copied.synchronize()

    def describe(self) -> ShardFile:
        return ShardFile(self.shard.name, self.shard.group, len(self.content), checksum(self.content))

    def weight_digests(self) -> dict[str, str]:
        if self.shard.group != "model":
            return {}
        return {name: hashlib.sha256(piece.numpy().data).hexdigest() for name, piece in self._pieces.items()}


def weights_sha256(digests: Mapping[str, str]) -> str:
    """One hash of the model that does not depend on how it was cut into files."""
    return hashlib.sha256("".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()).hexdigest()
