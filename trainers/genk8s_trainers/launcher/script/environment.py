"""The environment variables that torchrun gives a process."""

import os

from genk8s_trainers.launcher.link import gloo_variables
from genk8s_trainers.launcher.rendezvous.protocol import Member, Round
from genk8s_trainers.utils.process import usable_threads


def torchrun_environment(
    group: Round, own: Member, local_rank: int, port: int, job: str, restarts: int, max_restarts: int
) -> dict[str, str]:
    node, address = group.members.index(own), group.members[0].address
    rank = sum(member.procs for member in group.members[:node]) + local_rank
    # Kubeflow's operators set these for a torchrun in the pod, from the size that the job had when the pod was made.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PET_", "TORCHELASTIC_"))}
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | gloo_variables(address)
    # torchrun leaves this unset for a single rank, which would then start a thread for each core of the pod's host.
    defaults["OMP_NUM_THREADS"] = "1" if own.procs > 1 else str(usable_threads())
    places = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": node,
        "ROLE_RANK": rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": group.world_size,
        "LOCAL_WORLD_SIZE": own.procs,
        "GROUP_WORLD_SIZE": len(group.members),
        "ROLE_WORLD_SIZE": group.world_size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": job,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        # The launcher has no torch, so rank 0 hosts the TCPStore.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return defaults | inherited | {name: str(value) for name, value in places.items()}
