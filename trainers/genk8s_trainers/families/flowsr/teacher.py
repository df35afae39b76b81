"""A student's teacher. Each checkpoint carries its weights, so the run needs no other once it has begun."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from genk8s_trainers.checkpoints.load import check_shapes
from genk8s_trainers.config.settings import flatten, settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr.config import FlowSrConfig
from genk8s_trainers.families.flowsr.convert import original_tensors
from genk8s_trainers.families.flowsr.model import Flow
from genk8s_trainers.interop.weights import Weights, read_weights

TEACHER_PREFIX = "teacher."


def read_teacher(config: FlowSrConfig) -> dict[str, Tensor]:
    """The averaged weights of `distill.teacher`, as derived tensors."""
    assert config.distill.teacher
    weights = read_weights(config.distill.teacher, config.distill.step)
    _check_settings(config, weights)
    with torch.device("meta"):
        wanted = dict(Flow(config).named_parameters())
    tensors = original_tensors(dataclasses.replace(weights, expected=list(wanted)), wanted, averaged=True)
    check_shapes({name: tuple(tensor.shape) for name, tensor in tensors.items()}, wanted, weights.source)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"The weights of {weights.source} are not finite. Take an earlier distill.step.")
    return {TEACHER_PREFIX + name: tensor.float() for name, tensor in tensors.items()}


def _check_settings(config: FlowSrConfig, teacher: Weights) -> None:
    """The student must see the images that the teacher was trained on. Only our own files record those settings."""
    if teacher.settings.get("fm_model.distilled"):
        raise UserError(f"{teacher.source} is itself a student. Set distill.teacher to an ordinary flow.")
    ours = flatten(dataclasses.asdict(config), FlowSrConfig)
    shared = [
        key
        for key, leaf in settings_of(FlowSrConfig).items()
        if leaf.rules.fixed and key.startswith(("model.", "ir.", "fm_model.")) and key != "fm_model.distilled"
    ]
    theirs = {key: value for key in shared if (value := teacher.settings.get(key, ours[key])) != ours[key]}
    if theirs:
        overrides = " ".join(f"{key}={_as_typed(value)}" for key, value in theirs.items())
        raise UserError(f"The teacher {teacher.source} was trained with other settings. Add: {overrides}")


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else "null" if value is None else str(value).lower()


def student_of(config: FlowSrConfig, derived: Mapping[str, Tensor]) -> Flow:
    """A copy of the teacher, which holds the teacher."""
    tensors = {name.removeprefix(TEACHER_PREFIX): tensor for name, tensor in derived.items()}
    student = Flow(config)
    student.load_state_dict(tensors)
    without_dropout = dataclasses.replace(config.model, dropout=0, use_checkpoint=False)
    flow, distill = dataclasses.replace(config.fm_model, distilled=False), type(config.distill)()
    with torch.device("meta"):
        teacher = Flow(dataclasses.replace(config, model=without_dropout, fm_model=flow, distill=distill))
    # As buffers that are not persistent they stay out of the state dict, which is then the UNet's, as for any flow.
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        delattr(layer := teacher.get_submodule(path), leaf)
        layer.register_buffer(leaf, tensor, persistent=False)
    student.teacher = teacher
    return student
