"""A stand-in for a GPU: tensors that say they are on `cuda:0`, and whose values the CPU holds and computes.

It follows CUDA's autocast rules, and refuses what CUDA refuses: mixed devices, `.numpy()` and the CPU's generators.
It changes torch for good, so it needs a process of its own, which has loaded backend.cpp before importing torch.
"""

import contextlib

import torch
import torch._dynamo  # It inspects torch's real stream classes, so it is imported before they are replaced.
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)


class DeviceError(RuntimeError):
    """A real GPU would refuse this too."""


class GpuTensor(torch.Tensor):
    """Has the shape and strides of `on_cpu`, and no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_cpu):
        layout = on_cpu.shape, on_cpu.stride(), on_cpu.storage_offset()
        return cls._make_wrapper_subclass(cls, *layout, dtype=on_cpu.dtype, device=GPU)

    def __init__(self, on_cpu):
        self.on_cpu = on_cpu

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        # Other threads, such as the one that saves checkpoints, are outside the mode.
        return _Dispatcher().__torch_dispatch__(func, types, args, kwargs)

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise DeviceError("NumPy cannot read a tensor on the GPU.")
        return self.cpu().numpy(force=True)

    def record_stream(self, stream):
        pass


class _Call:
    """One call of an operator, with its arguments under the names that its schema gives them."""

    def __init__(self, func, args, kwargs):
        self.func, self.name = func, func.overloadpacket.__name__
        self.named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        self.reads_gpu = any(isinstance(leaf, GpuTensor) for leaf in tree_leaves(self.named))
        # A copy goes where its target is, and any other result where it is asked for, or else where the inputs are.
        place = self.named["self"].device if self.name == "copy_" else self.named.get("device")
        self.writes_gpu = self.reads_gpu if place is None else torch.device(place).type == "cuda"

    def check(self):
        if self.writes_gpu and self.named.get("generator") is not None:
            raise DeviceError(f"{self.func} got a generator of the CPU for a tensor on the GPU.")
        if self.reads_gpu and self.name != "copy_":
            for argument in self.func._schema.arguments:
                if not all(self._accepts(argument, leaf) for leaf in tree_leaves(self.named.get(argument.name))):
                    raise DeviceError(f"{self.func} got tensors on both the CPU and the GPU: see `{argument.name}`.")

    def _accepts(self, argument, value):
        if isinstance(value, GpuTensor) or not isinstance(value, torch.Tensor):
            return True
        # CUDA fetches the indices of `tensor[...]` from the CPU, and reads a single number there, but writes nothing.
        is_subscript = argument.name == "indices" and "index" in self.name
        return is_subscript or (value.ndim == 0 and not argument.is_write)


class _Dispatcher(TorchDispatchMode):
    """As a mode it also sees the operators that make a tensor on the GPU without taking one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        call = _Call(func, args, kwargs)
        if not (call.reads_gpu or call.writes_gpu):
            return func(*args, **kwargs)
        call.check()
        cpu_args, cpu_kwargs = tree_map_only(GpuTensor, lambda tensor: tensor.on_cpu, (args, kwargs))
        if "device" in kwargs:
            cpu_kwargs["device"] = torch.device("cpu")
        if call.named.get("half_to_float"):
            # Only CUDA's softmax can widen its input itself.
            cpu_args = (cpu_args[0].float(), call.named["dim"], False)
        result = func(*cpu_args, **cpu_kwargs)
        if result is None or not call.writes_gpu:
            return result
        result = tree_map_only(torch.Tensor, GpuTensor, result)
        return return_and_correct_aliasing(func, args, kwargs, result) if call.reads_gpu else result


def _giving(value):
    return lambda *_, **__: value


class _Finished:
    """A stream or an event. Each operator has finished when it returns, so there is never anything to wait for."""

    __init__ = record = wait = wait_event = wait_stream = synchronize = _giving(None)
    query, elapsed_time = _giving(True), _giving(0.0)

    def record_event(self, event=None):
        return event or _Finished()


def _pinned(tensor):
    if tensor.is_cuda:
        raise DeviceError("Only a tensor on the CPU can be pinned.")
    return tensor.clone()


_CUDA = {
    "is_available": _giving(True),
    "is_bf16_supported": _giving(True),
    "is_current_stream_capturing": _giving(False),
    "device_count": _giving(1),
    "current_device": _giving(0),
    # MFU is computed only for a card whose peak is known.
    "get_device_name": _giving("Pretend A100"),
    "memory_reserved": _giving(0),
    "max_memory_allocated": _giving(2**30),
    **dict.fromkeys(("Event", "Stream", "current_stream", "default_stream"), _Finished),
    **dict.fromkeys(("stream", "device"), _giving(contextlib.nullcontext())),
    **dict.fromkeys(("_lazy_init", "init", "set_device", "synchronize"), _giving(None)),
    **dict.fromkeys(("empty_cache", "reset_peak_memory_stats"), _giving(None)),
}
_ACCELERATOR = {
    "is_available": _giving(True),
    "current_accelerator": _giving(torch.device("cuda")),
    "current_device_index": _giving(0),
    "set_device_index": _giving(None),
}


@contextlib.contextmanager
def pretending():
    vars(torch.cuda).update(_CUDA)
    vars(torch.accelerator).update(_ACCELERATOR)
    torch.Tensor.pin_memory = _pinned
    optimizer.Optimizer._accelerator_graph_capture_health_check = _giving(None)
    for module in (_foreach_utils, optimizer):
        module._foreach_supported_types.append(GpuTensor)
    # Otherwise `torch.tensor` moves its result to the GPU where no mode sees it.
    torch._C._set_only_lift_cpu_tensors(True)
    # `Module.to` cannot change a parameter's class in place.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    # Autograd has no thread for a GPU that it did not find at its start.
    with torch.autograd.set_multithreading_enabled(False), _Dispatcher():
        yield
