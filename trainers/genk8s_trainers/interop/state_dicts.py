"""Finding a network's tensors in what a trainer saved: nested in dictionaries, behind prefixes, and beside averages."""

import collections
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import some_of

T = TypeVar("T")
Keys = tuple[str, ...]

# What DDP, DeepSpeed, torch.compile, Lightning, FSDP and activation checkpointing put into the names of what they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module)\.")
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|shadow|averaged)(?![a-z])", re.IGNORECASE)
_OPTIMISER = re.compile("optimi[sz]er|^optim$", re.IGNORECASE)


class _Place(NamedTuple):
    keys: Keys
    """The way to a dictionary of tensors."""
    prefix: str

    def __str__(self) -> str:
        return ".".join(filter(None, [*self.keys, self.prefix.rstrip(".")])) or "the top level"


def unwrapped(named: Mapping[str, T]) -> dict[str, T]:
    """Take the wrappers out of the names, unless two names would become one."""
    plain = {name: _WRAPPERS.sub("", name) for name in named}
    uses = collections.Counter(plain.values())
    return {plain[name] if uses[plain[name]] == 1 else name: value for name, value in named.items()}


class Saved:
    def __init__(self, content: Mapping[str, Any], source: str) -> None:
        self._source = source
        self._groups: dict[Keys, dict[str, Tensor]] = {}
        self.unnamed_averages: list[Tensor] = []
        """A list in the order of the parameters, as torch-ema and diffusers keep it."""
        for keys, mapping in _mappings(content):
            if tensors := {str(name): value for name, value in mapping.items() if isinstance(value, Tensor)}:
                self._groups[keys] = unwrapped(tensors)
            if isinstance(listed := mapping.get("shadow_params"), list):
                self.unnamed_averages = [value for value in listed if isinstance(value, Tensor)]
        # Lightning's WeightAveraging moves the trained weights to this key, and leaves the averages in their place.
        self._averages_at = ("state_dict",) if "current_model_state" in content else None

    def state_dict(self) -> dict[str, Tensor]:
        """The likeliest dictionary, for a caller that knows no names."""

        def rank(keys: Keys) -> tuple[bool, bool, int]:
            return not _AVERAGE.search(".".join(keys)), _is_usual(keys), len(self._groups[keys])

        return dict(self._groups[max(self._groups, key=rank)]) if self._groups else {}

    def network(self, names: Collection[str], averaged: bool) -> tuple[dict[str, Tensor], list[str]]:
        """The tensors of the network that has these names, and notes for the user on what was chosen."""
        wanted = set(unwrapped(dict.fromkeys(names)))
        matches = self._matches(wanted)
        if not matches:
            return self.state_dict(), []
        # Averages may lack buffers and frozen parts, so they are laid over the trained tensors where there are any.
        best = max(matches.values())
        fullest = [place for place, count in matches.items() if count == best]
        base = self._only([place for place in fullest if not self._is_average(place)] or fullest)
        tensors, notes = self._at(base), []
        others = {name.partition(".")[0] for name in self._groups[base.keys] if not name.startswith(base.prefix)}
        if self._is_average(base):
            tensors = {name: t for name, t in tensors.items() if name in wanted or t.ndim}
            return tensors, [took_averages(str(base), self._source, has_trained=False)]
        copies = {
            place: found
            for place in matches
            if self._is_average(place) and (found := self._copies(place, base, tensors, wanted))
        }
        if copies:
            tensors = {n: t for n, t in tensors.items() if n in wanted or not _AVERAGE.search(n.partition(".")[0])}
            others = {name for name in others if not _AVERAGE.search(name)}
        if others:
            notes.append(f"Took the network at {base} of {self._source}, and left out {some_of(sorted(others))}.")
        if not (copies or self.unnamed_averages):
            return tensors, notes
        if not averaged:
            return tensors, [*notes, f"Took the trained weights ({base}) of {self._source}, not its averaged ones."]
        place = self._only(list(copies)) if copies else None
        averages = copies[place] if place else self._named_averages(tensors)
        return tensors | averages, [*notes, took_averages(str(place or "shadow_params"), self._source)]

    def _matches(self, wanted: set[str]) -> collections.Counter[_Place]:
        """How many of the names each place has. Latent diffusion's averages have the names without their dots."""
        spellings = wanted | {name.replace(".", "") for name in wanted}
        return collections.Counter(
            _Place(keys, name[:start])
            for keys, tensors in self._groups.items()
            for name in tensors
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
            if name[start:] in spellings
        )

    def _at(self, place: _Place) -> dict[str, Tensor]:
        tensors = self._groups[place.keys]
        return {name.removeprefix(place.prefix): t for name, t in tensors.items() if name.startswith(place.prefix)}

    def _is_average(self, place: _Place) -> bool:
        # ema-pytorch keeps the trained network inside its own module, as `online_model`.
        return place.keys == self._averages_at or bool(_AVERAGE.search(str(place)) and "online" not in str(place))

    def _copies(self, place: _Place, base: _Place, trained: Collection[str], wanted: set[str]) -> dict[str, Tensor]:
        """The averages at `place`. There are none if it is another network, or a part of the wanted one."""
        there = self._at(place)
        inside = place.prefix.removeprefix(base.prefix)
        if place.keys == base.keys and any(inside + name in wanted for name in there):
            return {}
        spellings = {name.replace(".", ""): name for name in trained} | {name: name for name in trained}
        found = {spellings[name]: tensor for name, tensor in there.items() if name in spellings}
        return found if 2 * len(found) > sum(tensor.ndim > 0 for tensor in there.values()) else {}

    def _named_averages(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if [tensor.shape for tensor in self.unnamed_averages] != [tensor.shape for tensor in trained.values()]:
            raise UserError(
                f"The averaged weights of {self._source} have no names, and do not match its trained ones in order. "
                "Save them as a state dict, or add sample.ema=false to take the trained ones."
            )
        return dict(zip(trained, self.unnamed_averages, strict=True))

    def _only(self, places: list[_Place]) -> _Place:
        places = [place for place in places if not _AVERAGE.search(str(place))] or places
        places = [place for place in places if _is_usual(place.keys)] or places
        if len(places) > 1:
            raise UserError(
                f"{self._source} holds several networks that fit: {some_of(list(map(str, places)))}. "
                "Save the state dict of the one that you mean in a file of its own."
            )
        return places[0]


def took_averages(place: str, source: str, has_trained: bool = True) -> str:
    otherwise = "For the trained ones, add sample.ema=false." if has_trained else "It has no others."
    return f"Took the averaged weights ({place}) of {source}. {otherwise}"


def _is_usual(keys: Keys) -> bool:
    return bool(keys) and all(key in _USUAL_KEYS for key in keys)


def _mappings(content: Mapping[str, Any]) -> Iterator[tuple[Keys, Mapping[Any, Any]]]:
    """All nested dictionaries, apart from an optimiser's. A pickled one may hold itself, so each is visited once."""
    waiting: collections.deque[tuple[Keys, Mapping[Any, Any]]] = collections.deque([((), content)])
    seen = {id(content)}
    while waiting:
        keys, mapping = waiting.popleft()
        yield keys, mapping
        for key, value in mapping.items():
            if isinstance(value, Mapping) and id(value) not in seen and not _OPTIMISER.search(str(key)):
                seen.add(id(value))
                waiting.append(((*keys, str(key)), value))
