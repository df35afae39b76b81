"""A plan as text."""

from genk8s.terminal.run_summary import printable
from genk8s_trainers.planning.result import Plan
from genk8s_trainers.utils.formatting import binary_size, counted, duration

_NAMES = {
    "optimizer": "optimiser",
    "gradients": "gradients and scratch",
    "save_buffers": "save buffers",
    "building": "building the model",
}
_INDENT = 14


def describe_plan(plan: Plan) -> str:
    hardware, card = plan.hardware, plan.hardware.card
    each = f"{hardware.procs} x {card.name}" if card else counted(hardware.procs, "CPU process", "CPU processes")
    frozen = f" trainable, {plan.frozen_parameters:,} frozen" if plan.frozen_parameters else ""
    rows = {
        "parameters": f"{plan.parameters:,}{frozen}",
        "batch": f"{plan.global_batch} a step; on a device, "
        f"{counted(plan.memory.passes, 'pass', 'passes')} of {plan.memory.micro_batch}",
        "memory": f"{_memory(plan)}\n{_listed(plan.memory.parts)}",
        **_fit(plan),
        "host memory": plan.host_bytes and f"a node: {_listed(plan.host_bytes)}",
        "FLOPs": f"{plan.flops_per_step:.3g} a step"
        + (f", {plan.flops_per_step * plan.steps:.3g} in {plan.steps:,} steps" if plan.steps else ""),
        "traffic": _traffic(plan),
        "time": plan.time and _time(plan),
        "storage": _storage(plan),
    }
    lines = [f"{plan.family} on {counted(hardware.nodes, 'node')} of {each}"]
    lines += [
        f"  {name:<{_INDENT - 2}}{text}".replace("\n", "\n" + " " * _INDENT) for name, text in rows.items() if text
    ]
    if plan.steps is None:
        lines.append("The run's length is in epochs. For its totals, add --samples with the size of the training set.")
    return printable("\n".join([*lines, *plan.notes]))


def gist_of(plan: Plan) -> str:
    assert plan.time and plan.hardware.card
    card, hours = plan.hardware.card.name, plan.time.gpu_hours
    cost = f"{_number(hours)} GPU-hours" if hours else f"{plan.time.step_seconds:.3g} s a step"
    return (
        f"{plan.parameters:,} parameters, {binary_size(plan.memory.bytes)} on each GPU, and {cost} "
        f"on the {card} at {plan.hardware.mfu:.0%} MFU."
    )


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{_NAMES.get(name, name)} {binary_size(size)}" for name, size in sizes.items() if size)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value < 10 else f"{value:.0f}"


def _memory(plan: Plan) -> str:
    needed, usable = plan.memory.bytes, plan.memory.usable_bytes
    if usable is None:
        return f"{binary_size(needed)} of tensors in a process"
    verdict = "fits" if needed <= usable else "DOES NOT FIT"
    return f"{binary_size(needed)} a GPU, which {verdict} the usable {binary_size(usable)}"


def _fit(plan: Plan) -> dict[str, str]:
    if (fit := plan.fit) is None:
        return {}
    if fit.largest_micro_batch:
        largest = f"up to {fit.largest_micro_batch}" + ", which is a device's whole share" * fit.is_whole_share
    elif fit.remedy:
        largest = f"none fits; it does with {' '.join(fit.remedy)}"
    else:
        largest = "none fits, whatever the settings; use more GPUs a node, or a larger card"
    sharding = "needed" if fit.needs_sharding else "not needed"
    if 0 < fit.largest_unsharded_micro_batch < fit.largest_micro_batch:
        sharding += f", but without it micro_batch is at most {fit.largest_unsharded_micro_batch}"
    return {"micro_batch": largest, "sharding": sharding}


def _traffic(plan: Plan) -> str:
    sent, between = plan.traffic.bytes_per_device, plan.traffic.bytes_per_node
    if not sent:
        return "none"
    text = f"a device sends {binary_size(sent)} a step"
    if between:
        text += f", and a node {binary_size(between)} to other nodes"
    if between and plan.time and plan.time.step_seconds:
        text += f"\nto send that within a step takes {_number(8 * between / plan.time.step_seconds / 1e9)} Gbit/s"
    return text


def _time(plan: Plan) -> str:
    assert plan.time
    time, text = plan.time, f"{plan.time.step_seconds:.3g} s a step"
    if time.hours is not None and time.gpu_hours is not None:
        text += f", {duration(3600 * time.hours)} in all, {_number(time.gpu_hours)} GPU-hours"
    return f"{text}, if the MFU is {plan.hardware.mfu:.0%}"


def _storage(plan: Plan) -> str:
    storage, text = plan.storage, f"{binary_size(plan.storage.checkpoint_bytes)} a checkpoint"
    if storage.bytes is None or storage.most_checkpoints is None:
        return text
    snapshots = f" and {counted(storage.snapshots, 'snapshot')}" if storage.snapshots else ""
    return f"{text}; up to {binary_size(storage.bytes)} in {counted(storage.most_checkpoints, 'checkpoint')}{snapshots}"
