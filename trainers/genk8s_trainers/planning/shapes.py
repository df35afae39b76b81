"""The results of one of torch's operators without their values: their shapes, and memory that costs nothing."""

import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_SMALLEST_MAPPED = 2**14
# Without MAP_NORESERVE, which Python names only from 3.13, Linux refuses one mapping that is larger than its memory.
_MAPPING = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0x4000 if sys.platform == "linux" else 0)


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments and results nest only in lists and tuples."""
    return type(value)(map_nested(change, item) for item in value) if type(value) in (list, tuple) else change(value)


def leaves_of(value: Any, kind: type = Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from leaves_of(item, kind)


class Outline:
    """A result's layout. `source` is the number of the input whose memory it shares, if it shares any."""

    def __init__(self, meta: Tensor, source: int | None) -> None:
        self.shape, self.strides, self.offset = meta.shape, meta.stride(), int(meta.storage_offset())
        self.dtype, self.source = meta.dtype, source

    def blank(self) -> Tensor:
        """A tensor of zeros. The system gives a large one no memory, as long as nothing is written to it."""
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        size = (last + 1) * self.dtype.itemsize if self.shape.numel() else 0
        if size < _SMALLEST_MAPPED:
            memory = torch.zeros(size, dtype=torch.uint8)
        else:
            memory = torch.frombuffer(mmap.mmap(-1, size, _MAPPING), dtype=torch.uint8)
        return torch.empty(0, dtype=self.dtype).set_(memory.untyped_storage(), 0, self.shape, self.strides)

    def within(self, source: Tensor, is_written: bool) -> Tensor:
        if is_written:
            return source if source.shape == self.shape else source.resize_(self.shape)
        return source.as_strided(self.shape, self.strides, source.storage_offset() + self.offset)


class Shapes:
    """Asks torch's meta device. That is slow, and layers repeat, so each answer is kept."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def of(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result, with an `Outline` in place of each tensor."""
        key = operator, torch.get_default_dtype(), _signature(args), _signature(tuple(kwargs.items()))
        if key not in self._known:
            args, values = map_nested(_as_meta, (args, tuple(kwargs.values())))
            inputs = {meta.untyped_storage()._cdata: number for number, meta in enumerate(leaves_of((args, values)))}
            kwargs = dict(zip(kwargs, values, strict=True))
            if any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments):
                kwargs["device"] = torch.device("meta")

            def outline(leaf: Any) -> Any:
                return Outline(leaf, inputs.get(leaf.untyped_storage()._cdata)) if isinstance(leaf, Tensor) else leaf

            self._known[key] = map_nested(outline, operator(*args, **kwargs))
        return self._known[key]


def _as_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)
