"""Noticing a rank whose state is no longer that of the others, before it can spread or be stored.

Wrong weights give wrong gradients, and the sum would carry those to every rank. A majority at the next save would then
agree on a state that is wrong too. So a checksum of the weights travels with each sum, and is judged before the update.
The rest of the state reaches other ranks only through the weights, a save or a handover, and is compared at those.
"""

import collections
import json
import math
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.optimizer_state import RECORD
from genk8s_trainers.engine.state import State
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.hardware.checksums import QUICK_BITS, digests_of, quick_checksum, rounding_of
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.utils.formatting import some_of
from genk8s_trainers.utils.pod import machine_name, node_name

_ROUNDING = 1e-4
"""Devices of different models may round an update otherwise."""
_ADVICE = (
    "If it happens again, let `forward` change no parameter, and keep no count of steps in the task. "
    "`genk8s check` may say more."
)


class ReplicasDifferError(Genk8sError):
    """Raised on all that compared. A rank that is neither the culprit nor sound had no majority to tell by."""

    def __init__(self, message: str, rank: int, is_culprit: bool = False, is_sound: bool = False) -> None:
        super().__init__(message)
        self.rank, self.is_culprit, self.is_sound = rank, is_culprit, is_sound


class Peer(NamedTuple):
    """A rank, as it introduces itself to its group."""

    rank: int
    part: int
    """Of a sharded state."""
    rounding: str
    machine: str
    name: str

    @classmethod
    def own(cls, world: World) -> "Peer":
        part = world.rank % (world.size // world.replicas.size)
        return cls(world.rank, part, rounding_of(world.device), machine_name(), node_name())


class Replicas:
    """One rank's side of the comparisons of one attempt. Without `peers`, all ranks make it together."""

    def __init__(
        self, state: State, world: World, clock: Clock, compares_bits: bool, peers: list[Peer] | None = None
    ) -> None:
        self._state, self._world, self._clock, self._compares_bits = state, world, clock, compares_bits
        self.peers = peers or [Peer(*fields) for fields in world.gather(Peer.own(world))]
        self._own, self._roundings = self.peers[world.rank], sorted({peer.rounding for peer in self.peers})
        self.size = 2 * QUICK_BITS * len(self._roundings)

    def take(self) -> Tensor:
        """To be summed over the replicas: each bit of the weights' checksum and its opposite, by kind of rounding."""
        bits = quick_checksum(_weights_of(self._state).values(), self._world.device)
        votes = bits.new_zeros(len(self._roundings), 2, QUICK_BITS)
        votes[self._roundings.index(self._own.rounding)] = torch.stack([bits, ~bits])
        return votes.flatten()

    def judge(self, sums: Tensor) -> None:
        """Raise `ReplicasDifferError` if, in the sum of the checksums, any bit has votes both ways."""
        if sums.view(-1, 2, QUICK_BITS).ne(0).all(1).any():
            # If the group breaks before it is known whose weights are wrong, none may be used.
            self._state.discard()
            with self._clock.during(Phase.COMMUNICATION):
                compare(self._state, self._world.replicas, self._own, _tensors_of(self._state), must_differ=True)

    def compare(self) -> None:
        """Compare all that a save would store. All ranks call it together."""
        if self._world.replicas.size == 1:
            return
        with self._clock.during(Phase.COMMUNICATION):
            if self._compares_bits:
                compare(self._state, self._world, self._own, _tensors_of(self._state))
            if len(self._roundings) > 1 or not self._compares_bits:
                self._compare_norms()

    def _compare_norms(self) -> None:
        world, model = self._world, self._state.layout.model
        trained = {name: weights.detach() for name, weights in model.named_parameters() if weights.requires_grad}
        own = torch.stack([norm.float() for norm in torch._foreach_norm(list(trained.values()))]).nan_to_num().tolist()
        first = world.replicas.from_rank_0(lambda: own)
        pairs = zip(trained, own, first, strict=True)
        apart = [name for name, *pair in pairs if not math.isclose(*pair, rel_tol=_ROUNDING)]
        if any(world.any(bool(apart))):
            self._state.discard()
            raise _undecided(*next((rank, names) for rank, names in enumerate(world.gather(apart)) if names))


def compare_before_handover(state: State | None, world: World, with_weights: bool) -> None:
    """All ranks call it together. Those that do not hold the newest step give no `state`."""
    compare(state, world, Peer.own(world), _tensors_of(state, with_weights) if state else {})


def compare(
    state: State | None, world: World, own: Peer, tensors: dict[str, Tensor], must_differ: bool = False
) -> None:
    """Raise on all of `world` if replicas that round alike differ. Only a majority's state is whole afterwards."""
    digests = digests_of(tensors)
    whole = xxhash.xxh3_64_hexdigest(json.dumps(digests, sort_keys=True).encode()) if state else None
    everyone: list[tuple[Peer, str | None]] = [(Peer(*peer), digest) for peer, digest in world.gather([own, whole])]
    votes: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for peer, digest in everyone:
        votes[peer.part, peer.rounding].update([digest] if digest else [])
    usual = {kind: max(counts, key=counts.__getitem__) for kind, counts in votes.items() if counts}
    odd = [(peer, digest) for peer, digest in everyone if digest and digest != usual[peer.part, peer.rounding]]
    if not odd:
        if must_differ:
            raise ReplicasDifferError("The checksums of the ranks' weights differed, and then agreed again.", own.rank)
        return
    has_majority = all(2 * votes[kind][digest] > votes[kind].total() for kind, digest in usual.items())
    is_odd = (own, whole) in odd
    if state:
        state.trust() if has_majority and not is_odd else state.discard()
    # No rank gets past these collectives, and so breaks the group, before every rank has acted on the verdict.
    first, kind = odd[0][0], (odd[0][0].part, odd[0][0].rounding)
    source = next(n for n, (peer, digest) in enumerate(everyone) if peer[1:3] == kind and digest == usual[kind])
    theirs = world.from_rank(source, lambda: digests)
    names = max(world.gather([n for n in digests if own == first and digests[n] != theirs.get(n)]), key=len)
    if not has_majority:
        raise _undecided(first.rank, names)
    culprit = own if is_odd else first
    where = f", in {some_of(names)}" * (culprit == first)
    message = f"{culprit.name} has corrupted the state of rank {culprit.rank}{where}. The other ranks outvoted it."
    raise ReplicasDifferError(message, culprit.rank, is_culprit=is_odd, is_sound=not is_odd)


def _undecided(rank: int, names: list[str]) -> ReplicasDifferError:
    return ReplicasDifferError(
        f"Rank {rank} has other weights than the first ranks, in {some_of(names)}. No majority says which are right, "
        f"so the job goes back to its last checkpoint.\n{_ADVICE}",
        rank,
    )


def _weights_of(state: State) -> dict[str, Tensor]:
    """A frozen parameter that the model changes by itself may rightly depend on a rank's samples."""
    changing = set(state.changing)
    return {name: weights for name, weights in state.layout.model.named_parameters() if name not in changing}


def _tensors_of(state: State, with_weights: bool = True) -> dict[str, Tensor]:
    groups = state.groups
    tensors = {
        f"{group}/{name}": tensor
        for group in ("optimizer", "ema", "engine")
        for name, tensor in groups[group].items()
        if not name.endswith(RECORD)
    }
    buffers = {name: tensor for name, tensor in groups["model"].items() if name not in state.frozen}
    return (buffers | _weights_of(state) if with_weights else {}) | tensors
