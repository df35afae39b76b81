"""Running torch code without the arithmetic and the memory of its large tensors.

Torch's fake tensors have no values at all, so they stop at an `item()`, at NumPy and at a file of weights. Here every
tensor is a plain one on the CPU. Small results are computed, such as a batch's masks and lengths. Any other is left as
zeros in memory that is never touched, and is marked as not known.
"""

import collections
import contextlib
import functools
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from genk8s_trainers.engine.flops import flops_of
from genk8s_trainers.planning.shapes import Outline, Shapes, leaves_of, map_nested
from genk8s_trainers.planning.storages import Storages

_ATEN = torch.ops.aten
_TINY, _MOST_FLOATS, _MOST_WHOLE_NUMBERS, _BUDGET = 2**12, 2**16, 2**22, 2**25
"""In elements: what is always computed, the limits for one operator, and the limit for all of a step."""
_MOST_WITHOUT_SHAPES = 2**26
_MOST_GUESSES = 20_000
_NOT_THE_MODELS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class Hollow(TorchDispatchMode):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.storages, self._shapes = Storages(), shapes
        self.must_be_resizable = False
        """Whether `torch.empty` takes its memory from torch's own allocator, which FSDP needs."""
        self.begin_counting()

    def begin_counting(self) -> None:
        self.flops = self.exchanged_bytes = 0
        self.guesses = collections.Counter[str]()
        """The lines at which a pass needed values that were not computed."""
        self._budget = _BUDGET
        self.storages.reset_peak()

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        """Also catches what does not go through torch's dispatcher."""
        resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            self.storages.note_size(storage)

        def reading(read: Any) -> Any:
            def guess_and_read(tensor: Tensor, **options: Any) -> Any:
                if type(tensor) is Tensor and not self.storages.of(tensor).is_known:
                    self._guess()
                return read(tensor, **options)

            return guess_and_read

        with (
            # FSDP frees and regains a block's weights in this way.
            mock.patch.object(torch.UntypedStorage, "resize_", resize_and_count),
            mock.patch.multiple(Tensor, tolist=reading(Tensor.tolist), numpy=reading(Tensor.numpy)),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            # A DTensor is working out its own shapes.
            return func(*args, **kwargs)
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            # It calls again with this process's rows.
            return NotImplemented
        inputs = list(leaves_of((args, tuple(kwargs.values()))))
        is_elsewhere = kwargs.get("device") is not None and kwargs["device"].type != "cpu"
        if is_elsewhere or func.namespace == "profiler" or not all(map(_is_plain, inputs)):
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            self.exchanged_bytes += max((tensor.nbytes for tensor in inputs), default=0)
            return func(*map_nested(lambda arg: arg.new_empty(0) if isinstance(arg, Tensor) else arg, args), **kwargs)
        are_known = all([self.storages.of(tensor).is_known for tensor in inputs])  # noqa: C419
        if func.is_view or torch.Tag.inplace_view in func.tags:
            result, is_known = func(*args, **kwargs), True
        else:
            result, is_known = self._result(func, args, kwargs, inputs, are_known)
            for tensor in _written(func, args, kwargs):
                self.storages.of(tensor).is_known = is_known
        for tensor in filter(_is_plain, leaves_of(result)):
            self.storages.of(tensor, is_known)
        if self._is_in_pass:
            self.flops += flops_of(func, args, kwargs, result)
        return result

    @property
    def _is_in_pass(self) -> bool:
        return self.storages.is_in_forward or torch._C._current_graph_task_id() != -1

    def _result(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], are_known: bool) -> tuple[Any, bool]:
        """The result, and whether its values are the true ones."""
        if func is _ATEN.empty.memory_format and self.must_be_resizable:
            tensor = _untouched(args[0], kwargs)
            return (tensor.zero_(), True) if tensor.numel() <= _MOST_FLOATS else (tensor, False)
        if func is _ATEN.index.Tensor and any(mask.dtype == torch.bool for mask in leaves_of(args[1])):
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
            inputs = list(leaves_of(args))
        elif func is _ATEN.masked_select.default:
            values, mask = torch.broadcast_tensors(*args)
            return self._result(_ATEN.index.Tensor, (values, [mask]), {}, inputs, are_known)
        elif func is _ATEN.nonzero.default and not are_known:
            return self._all_positions(args[0]), False

        written = _written(func, args, kwargs)
        is_in_place = bool(written) and (not func._schema.returns or func.overloadpacket.__name__.endswith("_"))
        try:
            outlines = None if is_in_place else self._shapes.of(func, args, kwargs)
        except Exception:
            # Its shape depends on values, it has no rule for shapes, or it is a mistake that the CPU will name.
            if sum(tensor.numel() for tensor in inputs) > _MOST_WITHOUT_SHAPES:
                raise
            if not are_known and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
                self._guess()
            return func(*args, **kwargs), are_known

        outputs = written if is_in_place else list(leaves_of(outlines, Outline))
        if not outputs and not are_known:
            self._guess()
        if self._is_worth_computing(func, inputs, outputs, are_known):
            # Zeros in place of unknown values may be refused, as in a division of whole numbers.
            with contextlib.suppress(*[] if are_known else [RuntimeError, IndexError]):
                result = func(*args, **kwargs)
                # What is written to it later may not be computed, and must then read as zeros.
                return (result.zero_() if "empty" in func.__name__ else result), are_known
        if is_in_place:
            return (args[0] if func._schema.returns else None), False

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, Outline):
                return leaf
            return leaf.blank() if leaf.source is None else leaf.within(inputs[leaf.source], bool(written))

        return map_nested(filled, outlines), False

    def _is_worth_computing(self, func: Any, inputs: list[Tensor], outputs: list[Any], are_known: bool) -> bool:
        size = max((each.shape.numel() for each in (*inputs, *outputs)), default=0)
        has_floats = any(each.dtype.is_floating_point or each.dtype.is_complex for each in outputs)
        if not are_known:
            # With these, a check that a loss is finite passes, and flags get through the gradients' buckets.
            return size <= _MOST_FLOATS and (func is _ATEN.copy_.default or not has_floats)
        if size <= _TINY:
            return True
        if size > min(self._budget, _MOST_FLOATS if has_floats else _MOST_WHOLE_NUMBERS):
            return False
        self._budget -= size
        return True

    def _as_positions(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype != torch.bool:
            return [index]
        return list((index.nonzero() if self.storages.of(index).is_known else self._all_positions(index)).unbind(1))

    def _all_positions(self, mask: Tensor) -> Tensor:
        """A mask that is not known is taken to select everything, which needs the most memory."""
        self._guess()
        return Outline(torch.empty(mask.numel(), mask.ndim, dtype=torch.int64, device="meta"), None).blank()

    def _guess(self) -> None:
        if self._is_in_pass:
            frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
            file, line = next(frame for frame in frames if not frame[0].startswith(_NOT_THE_MODELS))
            self.guesses[f"{file}, line {line}"] += 1
            if self.guesses.total() > _MOST_GUESSES:
                raise RuntimeError("a loop waits for a value that never comes")


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _untouched(shape: list[int], options: dict[str, Any]) -> Tensor:
    """`torch.empty`, which would fill its result with NaN in a process that has asked for deterministic kernels."""
    meta = torch.empty(shape, dtype=options.get("dtype"), memory_format=options.get("memory_format"), device="meta")
    memory = torch.UntypedStorage(meta.nbytes)
    return torch.empty(0, dtype=meta.dtype).set_(memory, 0, meta.shape, meta.stride())


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(number, each.name) for number, each in arguments if each.alias_info and each.alias_info.is_write]


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    given = [args[number] if number < len(args) else kwargs.get(name) for number, name in _written_arguments(func)]
    return list(leaves_of(given))
