"""The optimisers that a task builds itself: checking them, stepping them, and saving and restoring their state."""

import copy
import dataclasses
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from genk8s_trainers.config.settings import flatten
from genk8s_trainers.engine.optimizer_state import flatten_state, unflatten_state
from genk8s_trainers.engine.sharding.optimizers import fit_to_rows
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import some_of

_CONFIGURED = ("name", "lr", "beta1", "beta2", "eps", "weight_decay")
"""The settings under `optim` that describe the engine's optimiser, and that a task's own need not read."""


class UnusableOptimizerError(UserError):
    """`build_optimizer` returned something that would not train the model as the user expects."""


class TaskOptimizers:
    """The optimisers of one phase, which all step on the same gradient."""

    def __init__(self, optimizers: list[torch.optim.Optimizer], model: nn.Module, phase: str | None) -> None:
        self._optimizers, self._prefix = optimizers, phase or "all"
        self.needs_closure = any(map(_needs_closure, optimizers))
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._as_built = [copy.deepcopy(_options(group)) for group in self._groups]
        self._first_attributes = [_numbers_of(optimizer) for optimizer in optimizers]
        held = Counter(parameter for group in self._groups for parameter in group["params"])
        where = f" in the phase {phase}" if phase else ""
        if any(parameter not in self._names for parameter in held):
            raise UnusableOptimizerError(
                f"An optimiser{where} holds a tensor that is no parameter of the model, so it would never be saved.\n"
                "Take the parameters from the `model` that build_optimizer is given."
            )
        self.parameters = {name: p for p, name in self._names.items() if p in held and p.requires_grad}
        if shared := [name for name, parameter in self.parameters.items() if held[parameter] > 1]:
            raise UnusableOptimizerError(
                f"{some_of(shared)} would be updated twice{where}. Give each parameter to one optimiser of a phase."
            )
        if any(hasattr(optimizer.step, "_wrapped_by_lr_sched") for optimizer in optimizers):
            raise UnusableOptimizerError(
                f"An optimiser{where} has a torch scheduler, which would stay at its first rate, as nothing steps it.\n"
                "Leave the scheduler out, and write the schedule as lr_factor."
            )
        if not self.parameters:
            raise UnusableOptimizerError(f"No optimiser{where} holds a trainable parameter. Correct build_optimizer.")

    def learning_rate(self, factor: float) -> float:
        return float(self._as_built[0].get("lr") or 0) * factor

    def step(self, factor: float, skip: Tensor, closure: Callable[[], float] | None) -> None:
        # Only some optimisers can skip an update on the device, so the host waits for the answer here.
        if skip:
            return
        for group, as_built in zip(self._groups, self._as_built, strict=True):
            if as_built.get("lr") is not None:
                group["lr"] = as_built["lr"] * factor
        for optimizer in self._optimizers:
            # Gradients are summed and clipped as dense tensors, and this optimiser takes only the rows in use.
            for parameter in _parameters_of(optimizer) if isinstance(optimizer, torch.optim.SparseAdam) else ():
                parameter.grad = None if parameter.grad is None else parameter.grad.to_sparse(1)
            optimizer.step(closure) if closure and _needs_closure(optimizer) else optimizer.step()

    def tensors(self) -> dict[str, Tensor]:
        as_built, states = iter(self._as_built), []
        for optimizer, first in zip(self._optimizers, self._first_attributes, strict=True):
            state, names = optimizer.state_dict(), [self._names[parameter] for parameter in _parameters_of(optimizer)]
            by_key = state.pop("state").items()
            # Only what the optimiser itself has changed in a group is stored. The rest comes from `build_optimizer`
            # again, so that a setting which the user changes on a resume takes effect.
            groups = [_changed_options(group, next(as_built)) for group in state.pop("param_groups")]
            own = {
                "class": type(optimizer).__name__,
                "trains": sorted(self.parameters.keys() & names),
                "of": {names[key]: value for key, value in by_key if isinstance(key, int)},
                "shared": {key: value for key, value in by_key if not isinstance(key, int)},
            }
            # A hand-written optimiser often counts its steps in an attribute, which its `state_dict` leaves out.
            attributes = {name: value for name, value in _numbers_of(optimizer).items() if value != first.get(name)}
            states.append(own | {"attributes": attributes, "groups": groups, "more": state})
        return flatten_state(states, self._prefix)

    def restore(self, tensors: Mapping[str, Tensor], source: str) -> None:
        saved = unflatten_state(tensors, self._prefix) or []
        kinds = [type(optimizer).__name__ for optimizer in self._optimizers]
        if [state["class"] for state in saved] != kinds:
            was = ", ".join(state["class"] for state in saved) or "another optimiser or phase"
            raise _misfit(source, f"It is that of {was}, and build_optimizer gives {', '.join(kinds)}")
        for optimizer, state, first in zip(self._optimizers, saved, self._first_attributes, strict=True):
            parameters = {self._names[parameter]: parameter for parameter in _parameters_of(optimizer)}
            if moved := sorted((self.parameters.keys() & parameters) ^ set(state["trains"])):
                raise _misfit(source, f"{state['class']} has gained or lost {some_of(moved)}")
            groups = optimizer.state_dict()["param_groups"]
            if any(state["groups"]):
                if len(groups) != len(state["groups"]):
                    raise _misfit(source, f"{state['class']} has other parameter groups")
                groups = [group | changed for group, changed in zip(groups, state["groups"], strict=True)]
            numbered = {number: state["of"][name] for number, name in enumerate(parameters) if name in state["of"]}
            optimizer.load_state_dict({"state": numbered | state["shared"], "param_groups": groups, **state["more"]})
            vars(optimizer).update(first | state.get("attributes", {}))
            for name in state["of"].keys() & parameters:
                _undo_casts(optimizer.state[parameters[name]], state["of"][name], parameters[name])
        # Loading replaces the groups' dictionaries.
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]


def optimizers_of(task: Task[Any], model: nn.Module) -> dict[str | None, TaskOptimizers]:
    """The task's own optimisers by phase. It is empty for a task that leaves the optimiser to the settings."""
    built, train = _by_phase(task.build_optimizer(model)), task.config.train
    for optimizer in itertools.chain(*built.values()) if train.shard else ():
        fit_to_rows(optimizer, train.exact)
    phases = {phase: TaskOptimizers(optimizers, model, phase) for phase, optimizers in built.items()}
    if not phases:
        return phases
    if task.phase_parameters(model):
        raise UnusableOptimizerError("The task has both build_optimizer and phase_parameters. Keep one of them.")
    trained = {name for optimizers in phases.values() for name in optimizers.parameters}
    if missed := [name for name, p in model.named_parameters() if p.requires_grad and name not in trained]:
        raise UnusableOptimizerError(
            f"No optimiser holds {some_of(missed)}, which would never train.\n"
            "Add them in build_optimizer, or freeze them in build_model with requires_grad_(False)."
        )
    _check_settings_are_read(task, model)
    return phases


def parameters_by_phase(task: Task[Any], model: nn.Module) -> dict[str | None, dict[str, nn.Parameter]]:
    """What each of the optimisers that `optim` describes trains. Without phases there is one, under None."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    given = {phase: set(parameters) for phase, parameters in (task.phase_parameters(model) or {}).items()}
    if not given:
        return {None: trainable}
    if odd := [name for name, parameter in trainable.items() if sum(parameter in own for own in given.values()) != 1]:
        raise UnusableOptimizerError(
            f"phase_parameters gives {some_of(odd)} to no phase or to several. Give each trainable parameter to one."
        )
    if idle := [phase for phase, own in given.items() if own.isdisjoint(trainable.values())]:
        raise UnusableOptimizerError(f"The phase {idle[0]} has no trainable parameter. Correct phase_parameters.")
    return {phase: {name: p for name, p in trainable.items() if p in own} for phase, own in given.items()}


def _by_phase(built: Any) -> dict[str | None, list[torch.optim.Optimizer]]:
    if built is None:
        return {}
    phases: dict[Any, Any] = dict(built) if isinstance(built, Mapping) else {None: built}
    phases = {phase: list(given) if isinstance(given, list | tuple) else [given] for phase, given in phases.items()}
    has_names = not isinstance(built, Mapping) or (built and all(isinstance(name, str) and name for name in built))
    others = [item for given in phases.values() for item in given if not isinstance(item, torch.optim.Optimizer)]
    if others or not has_names:
        raise UnusableOptimizerError(
            f"build_optimizer gave {type(others[0] if others else built).__name__}. Return an optimiser, a list of "
            "them, or a dictionary of those by the phases' names.\nFor a schedule of the rate, write lr_factor."
        )
    return phases


def _check_settings_are_read(task: Task[Any], model: nn.Module) -> None:
    """Refuse an override such as `optim.lr=1e-5` if the task builds the same optimisers without it."""

    def described(phases: Mapping[str | None, list[Any]]) -> str:
        optimizers = [optimizer for given in phases.values() for optimizer in given]
        return repr([(type(each), [_options(group) for group in each.param_groups]) for each in optimizers])

    # A task with a constructor of its own may have read the settings there.
    if type(task).__init__ is not Task.__init__:
        return
    defaults = type(task.config)().optim
    for name in _CONFIGURED:
        value, default = getattr(task.config.optim, name), getattr(defaults, name)
        if value not in (default, *(flatten(preset).get(f"optim.{name}") for preset in task.presets.values())):
            twin, optim = copy.copy(task), dataclasses.replace(task.config.optim, **{name: default})
            twin.config = dataclasses.replace(task.config, optim=optim)
            if described(_by_phase(twin.build_optimizer(model))) == described(
                _by_phase(copy.copy(task).build_optimizer(model))
            ):
                raise UnusableOptimizerError(
                    f"optim.{name}={value} would have no effect, because the task builds its own optimiser.\n"
                    f"Read self.config.optim.{name} in build_optimizer, or leave the setting out."
                )


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _numbers_of(optimizer: torch.optim.Optimizer) -> dict[str, int | float]:
    return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)}


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _changed_options(group: Mapping[str, Any], as_built: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in _options(group).items() if key != "lr"}
    return {k: v for k, v in options.items() if isinstance(v, Tensor) or k not in as_built or v != as_built[k]}


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it evaluates the loss several times in a step, as L-BFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _undo_casts(loaded: dict[str, Any], saved: Mapping[str, Any], parameter: nn.Parameter) -> None:
    """Torch casts loaded state to the parameter's type, and fused kernels also need it in the parameter's layout."""
    for key, value in saved.items():
        if isinstance(value, Tensor) and isinstance(cast := loaded.get(key), Tensor):
            like = parameter if value.shape == parameter.shape else value
            if (cast.dtype, cast.stride()) != (value.dtype, like.stride()):
                loaded[key] = torch.empty_like(like, dtype=value.dtype, device=cast.device).copy_(value)


def _misfit(source: str, how: str) -> UserError:
    return UserError(
        f"The optimiser's state in {source} does not fit. {how}.\n"
        "Put build_optimizer back as it was, or start a new run from these weights with init.path."
    )
