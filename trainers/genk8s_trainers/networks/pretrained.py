"""Pretrained models of `transformers`, by hub name, folder or s3:// URL. Code that comes with one is never run."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import fetch, is_hub_name
from genk8s_trainers.networks.hub import HubModel, HubRefusal
from genk8s_trainers.networks.shapes_only import needs_weights
from genk8s_trainers.utils.extras import needing_extra

_UNUSABLE = (HubRefusal, OSError, ValueError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError)


class Pretrained:
    def __init__(self, location: str, advice: str) -> None:
        """Reads only the model's config. `advice` ends each error."""
        with needing_extra("pretrained"):
            import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._transformers, self._location, self._advice = transformers, location, advice
        with self._explained():
            self._hub = HubModel(location) if is_hub_name(location) else None
        place = self._hub.folder if self._hub else fetch(location)
        self._place = place.parent if place.is_file() else place
        with self._explained():
            self.config: Any = transformers.AutoConfig.from_pretrained(self._place, trust_remote_code=False)

    def wrong_kind(self) -> UserError:
        return UserError(f"{self._location} is a {self.config.model_type} model. {self._advice}")

    def network(self, unused: tuple[str, ...] = (), only_safetensors: bool = True, kind: str = "AutoModel") -> Any:
        """Load the network, frozen and in float32. Only tensors whose names begin with `unused` may be missing."""
        loader = getattr(self._transformers, kind)
        if not needs_weights():
            return loader.from_config(self.config).float().eval().requires_grad_(False)
        with self._explained():
            self._fetch_weights(only_safetensors)
            network, loading = loader.from_pretrained(
                self._place,
                config=self.config,
                use_safetensors=only_safetensors or None,
                weights_only=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        if missing := sorted(name for name in loading["missing_keys"] if not name.startswith(unused)):
            raise UserError(
                f"The encoder {self._location} lacks {len(missing)} tensors, such as {missing[0]}. Copy it again."
            )
        return network.to(torch.float32).eval().requires_grad_(False)

    def text_encoder(self) -> Any:
        """The network of a model such as T5 or BERT, without any decoder."""
        if type(self.config) not in self._transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            raise self.wrong_kind()
        return self.network(unused=("pooler.",), kind="AutoModelForTextEncoding")

    def tokenizer(self) -> Any:
        """A tokenizer of the library `tokenizers`."""
        from tokenizers import Tokenizer

        with self._explained():
            if (file := self._first_of("tokenizer.json")) is None:
                raise ValueError("it has no tokenizer.json.")
            return Tokenizer.from_buffer(file.read_bytes())

    def normalisation(self) -> tuple[list[float], list[float]] | None:
        """The mean and deviation of each channel, if the model comes with a preprocessor's settings that have them."""
        with self._explained():
            if (file := self._first_of("preprocessor_config.json", "processor_config.json")) is None:
                return None
            settings = json.loads(file.read_bytes())
            if not isinstance(settings, dict):
                raise ValueError(f"its {file.name} is not a JSON object.")
        settings = settings.get("image_processor", settings)
        mean, deviation = settings.get("image_mean"), settings.get("image_std")
        return (mean, deviation) if mean and deviation else None

    def _first_of(self, *files: str) -> Path | None:
        if self._hub:
            return self._hub.first_of(*files)
        return next((self._place / file for file in files if os.path.lexists(self._place / file)), None)

    def _fetch_weights(self, only_safetensors: bool) -> None:
        kinds = ["model.safetensors"] if only_safetensors else ["model.safetensors", "pytorch_model.bin"]
        found = self._first_of(*(file for kind in kinds for file in (kind, f"{kind}.index.json")))
        if found and found.suffix == ".json":
            for shard in sorted(set(json.loads(found.read_bytes()).get("weight_map", {}).values())):
                self._first_of(shard)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _UNUSABLE as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise UserError(f"Cannot load the encoder {self._location}: {reason}\n{self._advice}") from None
