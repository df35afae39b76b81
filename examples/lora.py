"""LoRA (Hu et al., 2021) on DistilGPT2 with peft. It learns the lines of a text file, or else made-up ones.

genk8s run examples/lora.py:Lora --out runs/lora    # add data.path=FILE for your own text
genk8s sample runs/lora --out samples/lora
genk8s export runs/lora --out adapter               # for PeftModel.from_pretrained
"""

import dataclasses
import functools
import itertools

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from genk8s_trainers.config import Config, setting
from genk8s_trainers.engine.task import Task
from genk8s_trainers.inputs import fetch

ANIMALS = ["fox", "owl", "bear", "crab", "goat", "moth", "seal", "wolf"]


@dataclasses.dataclass
class LoraSettings(Config):
    base: str = setting("distilbert/distilgpt2", "The pretrained model.", fixed=True)
    rank: int = setting(8, "Rank of the adapters.", minimum=1, fixed=True)


class Lora(Task[LoraSettings]):
    presets = {"demo": {"train": {"steps": 60, "global_batch": 12, "micro_batch": 12}, "optim": {"lr": 0.003}}}

    @functools.cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.config.base, pad_token="<|endoftext|>")

    def load_data(self):
        if self.config.data.path:
            return [line for line in fetch(self.config.data.path).read_text("utf-8-sig").splitlines() if line.strip()]
        return [f"The {a} met the {b}, so the {b} met the {a}." for a, b in itertools.permutations(ANIMALS, 2)]

    def collate(self, lines):
        end = self.tokenizer.eos_token
        batch = self.tokenizer([end + line + end for line in lines], padding=True, truncation=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    def build_model(self):
        adapters = LoraConfig(r=self.config.rank, lora_dropout=0.05, fan_in_fan_out=True, task_type="CAUSAL_LM")
        return get_peft_model(AutoModelForCausalLM.from_pretrained(self.config.base), adapters)

    def sample(self, model, count):
        starts = self.tokenizer([self.tokenizer.eos_token] * count, return_tensors="pt").to(model.device)
        tokens = model.generate(**starts, do_sample=True, max_new_tokens=30, pad_token_id=self.tokenizer.eos_token_id)
        yield "lines.txt", "\n".join(self.tokenizer.batch_decode(tokens, skip_special_tokens=True)).encode()
