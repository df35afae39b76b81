"""Finding the transformers, diffusers and peft objects in a model, and saving them as those libraries load them.

They are recognised by the names of their classes, so none of the libraries is imported for a model that does without.
"""

import contextlib
import copy
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from genk8s_trainers.errors import UserError
from genk8s_trainers.interop.weights import untied
from genk8s_trainers.secrets import holds_secret, is_secret_setting, line_of_secret

_PEFT = {"peft.PeftModel"}
_MODELS = {"transformers.PreTrainedModel", "diffusers.ModelMixin"}
_ACCESSORIES = {
    "transformers.PreTrainedTokenizerBase",
    "transformers.ProcessorMixin",
    "transformers.ImageProcessingMixin",
    "transformers.FeatureExtractionMixin",
    "diffusers.SchedulerMixin",
}


def find_parts(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that can be saved, by their names in the model. The model's own is empty."""
    parts: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_inside = any(not outer or name.startswith(f"{outer}.") for outer in parts)
        # A whole model that has adapters somewhere inside would be saved under names that nothing loads.
        if not is_inside and (_is_adapted(module) or (_is(module, _MODELS) and not _holds_adapters(module))):
            parts[name] = module
    # A task may keep the base model next to its peft wrapper.
    inner = {each for part in parts.values() for each in part.modules() if each is not part}
    return {name: part for name, part in parts.items() if part not in inner}


def find_accessories(owners: Iterable[object]) -> dict[str, Any]:
    """The tokenizers, processors and schedulers that are attributes of these objects, by the attribute's name."""
    found: dict[str, Any] = {}
    for owner in owners:
        # Other properties are left alone, as one may open the training set.
        lazy = [
            name
            for name in dir(type(owner))
            if re.search("(tokenizer|processor|scheduler)$", name)
            if isinstance(getattr(type(owner), name, None), property | functools.cached_property)
        ]
        for name in dict.fromkeys([*vars(owner), *lazy]):
            value = getattr(owner, name, None)
            if _is(value, _ACCESSORIES) and not any(value is each for each in found.values()):
                found.setdefault(name.lstrip("_"), value)
    return found


def save_part(part: Any, folder: Path) -> list[Tensor]:
    """Write a model, or only its adapters if it has any. Returns the model's tensors that the files stand for."""
    if not _is_adapted(part):
        with _without_undeclared_ties(part):
            part.save_pretrained(
                folder, **({"safe_serialization": True} if _is(part, {"diffusers.ModelMixin"}) else {})
            )
        skipped = getattr(part, "_keys_to_ignore_on_save", None) or ()
        return [tensor for name, tensor in part.state_dict().items() if name not in skipped]

    from peft import get_peft_model_state_dict

    states = {
        name: get_peft_model_state_dict(part, None, name, save_embedding_layers=False) for name in part.peft_config
    }
    written = [tensor for state in states.values() for tensor in state.values()]
    if _is(part, _PEFT):
        part.save_pretrained(str(folder), safe_serialization=True)
        # The model card is an empty form, and would stand in the way of the user's own.
        (folder / "README.md").unlink(missing_ok=True)
        # Prompt learning saves what its encoder computes.
        return [*written, *getattr(part, "prompt_encoder", nn.Module()).parameters()]
    for name, state in states.items():
        _save_injected(part.peft_config[name], state, folder if name == "default" else folder / name)
    return written


def remove_secrets(folder: Path) -> list[str]:
    """Libraries save the arguments that an object was made with, a token among them. Returns the keys removed."""
    removed: list[str] = []
    for path in sorted(folder.rglob("*config.json")):
        content, known = json.loads(path.read_bytes()), len(removed)
        content = _without_secrets(content, removed)
        if len(removed) > known:
            path.write_text(json.dumps(content, indent=2) + "\n")
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".jinja", ".json", ".py") and (line := line_of_secret(path.read_text(errors="replace"))):
            raise UserError(f"{path.name} would be exported, and has a secret on line {line}. Take it out.")
    return removed


def _is(value: object, classes: set[str]) -> bool:
    return any(f"{each.__module__.partition('.')[0]}.{each.__name__}" in classes for each in type(value).__mro__)


def _is_adapted(module: nn.Module) -> bool:
    """`add_adapter` and `inject_adapter_in_model` put adapters into a model without wrapping it."""
    return _is(module, _PEFT) or bool(vars(module).get("peft_config"))


def _holds_adapters(module: nn.Module) -> bool:
    return any(map(_is_adapted, module.modules()))


def _save_injected(config: Any, state: Mapping[str, Tensor], folder: Path) -> None:
    """Write the files that a `PeftModel` around the model would."""
    config = copy.copy(config)
    config.inference_mode = True
    config.save_pretrained(str(folder))
    tensors = untied({f"base_model.model.{name}": tensor for name, tensor in state.items()})
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


@contextlib.contextmanager
def _without_undeclared_ties(part: nn.Module) -> Iterator[None]:
    """A library refuses tensors that share memory, unless its own class ties them again when it loads."""
    declared = getattr(part, "all_tied_weights_keys", ())

    def untie(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
        state.update(untied({name: each for name, each in state.items() if name not in declared}))

    with part.register_state_dict_post_hook(untie):
        yield


def _without_secrets(value: Any, removed: list[str]) -> Any:
    if isinstance(value, list):
        return [_without_secrets(item, removed) for item in value]
    if not isinstance(value, dict):
        return value
    secret = [name for name, item in value.items() if _is_secret(name, item)]
    removed += secret
    return {name: _without_secrets(item, removed) for name, item in value.items() if name not in secret}


def _is_secret(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_secret(name, item) for item in value)
    if not isinstance(value, str):
        return False
    # A key such as `image_break_token` names a word of the vocabulary.
    is_word = name.endswith("_token") and not re.search("(access|api|auth|hf|hub)_token$", name)
    return holds_secret(value) if is_word else is_secret_setting(name, value)
