"""What `export` writes to a folder loads in the libraries, and computes what the run's model does."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import genk8s
from genk8s_trainers.errors import UserError
from genk8s_trainers.interop.hugging_face import remove_secrets
from genk8s_trainers.store import open_store
from tests.inference import own
from tests.support.programs import invoke
from tests.support.training import train

X = torch.rand(2, 1, 4, 4, generator=torch.Generator().manual_seed(0))
LEDGER = ".genk8s-export.json"


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def trained(name):
        if not (folder / name).exists():
            train(folder / name, family=f"{own.__file__}:{name}")
        return folder / name

    return trained


def export(run, out, *more):
    return json.loads(invoke("export", run, "--out", out, "--json", *more).stdout)


def is_same(first, second):
    return own.output_of(first.eval(), X).equal(own.output_of(second, X))


def contents(store):
    return {key: store.read(key) for key in store.sizes()}


def test_one_diffusers_model_goes_on_top_with_its_scheduler(run_of, tmp_path):
    from diffusers import DDPMScheduler, UNet2DModel

    run = run_of("Diffusion")
    result, unet = export(run, tmp_path / "a"), genk8s.load(run).model.unet
    assert result["files"] == ["config.json", "diffusion_pytorch_model.safetensors", "scheduler_config.json"]
    assert is_same(UNet2DModel.from_pretrained(tmp_path / "a"), unet)
    assert DDPMScheduler.from_pretrained(tmp_path / "a").config.num_train_timesteps == 7
    export(run, tmp_path / "b", "sample.ema=false")
    assert not is_same(UNet2DModel.from_pretrained(tmp_path / "b"), unet)


def test_several_models_get_subfolders_and_nothing_trained_is_lost(run_of, tmp_path, monkeypatch):
    from diffusers import UNet2DModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "aB3" * 12)
    said, model = invoke("export", run_of("Several"), "--out", tmp_path).stdout, genk8s.load(run_of("Several")).model
    assert "unet/, text/, tokenizer/" in said and "label.weight" in said and "secrets: token" in said
    assert is_same(UNet2DModel.from_pretrained(tmp_path, subfolder="unet"), model.unet)
    assert is_same(text := AutoModelForCausalLM.from_pretrained(tmp_path / "text"), model.text)
    assert text.lm_head.weight is text.transformer.wte.weight
    assert AutoTokenizer.from_pretrained(tmp_path / "tokenizer").image_break_token == "[IMG_BREAK]"
    others = safetensors.torch.load_file(tmp_path / "other_tensors.safetensors")
    assert list(others) == ["label.weight"] and others["label.weight"].equal(model.label.weight)
    for key, content in contents(open_store(str(tmp_path))).items():
        assert key.endswith((".json", ".safetensors")) and token.encode() not in content


def test_the_module_itself_may_be_the_model(run_of, tmp_path):
    from transformers import GPT2LMHeadModel

    assert export(run_of("Itself"), tmp_path)["parts"] == {"model": "."}
    assert is_same(GPT2LMHeadModel.from_pretrained(tmp_path), genk8s.load(run_of("Itself")).model)


def test_of_a_peft_model_only_the_adapter_is_written(run_of, tmp_path):
    from peft import PeftModel

    assert export(run_of("Lora"), tmp_path)["files"] == ["adapter_config.json", "adapter_model.safetensors"]
    ours = genk8s.load(run_of("Lora")).model.lm
    assert is_same(PeftModel.from_pretrained(own.tiny_gpt(), tmp_path), ours) and not is_same(own.tiny_gpt(), ours)


def test_a_frozen_head_that_was_drawn_at_random_is_written_beside_the_adapter(run_of, tmp_path):
    assert export(run_of("RandomHead"), tmp_path)["other_tensors"] == [name := "lm.base_model.model.lm_head.weight"]
    written = safetensors.torch.load_file(tmp_path / "other_tensors.safetensors")
    assert written[name].equal(genk8s.load(run_of("RandomHead")).model.get_parameter(name))


def test_an_added_adapter_is_written_with_what_trained_beside_it(run_of, tmp_path):
    from peft import PeftModel

    assert export(run_of("Injected"), tmp_path)["other_tensors"] == ["lm.transformer.ln_f.weight"]
    base = own.Holder(lm=own.tiny_gpt())
    base.load_state_dict(safetensors.torch.load_file(tmp_path / "other_tensors.safetensors"), strict=False)
    assert is_same(PeftModel.from_pretrained(base.lm, tmp_path), genk8s.load(run_of("Injected")).model.lm)


def test_an_adapter_that_was_added_to_a_diffusers_model_loads_in_peft(run_of, tmp_path):
    from peft import PeftModel

    assert export(run_of("InjectedUnet"), tmp_path)["files"] == ["adapter_config.json", "adapter_model.safetensors"]
    ours = genk8s.load(run_of("InjectedUnet")).model.unet
    assert is_same(PeftModel.from_pretrained(own.tiny_unet(), tmp_path), ours) and not is_same(own.tiny_unet(), ours)


def test_a_secret_that_cannot_be_left_out_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"vocab": ["hf_" + "aB3" * 12]}))
    with pytest.raises(UserError, match=r"tokenizer\.json would be exported, and has a secret"):
        remove_secrets(tmp_path)


def test_force_replaces_a_whole_export_and_nothing_else(run_of, location):
    (store := open_store(location)).write("README.md", b"mine")
    export(run_of("Diffusion"), location)

    def assert_refused(words, *more):
        before = contents(store)
        with pytest.raises(UserError, match=words):
            export(run_of("Lora"), location, *more)
        assert contents(store) == before

    assert_refused("add --force")
    store.write("adapter_model.safetensors", b"mine")
    assert_refused("adapter_model.safetensors exists, and is not an earlier export", "--force")
    store.delete(["adapter_model.safetensors"])
    store.write("config.json", b"edited")
    assert_refused("config.json has changed since it was exported", "--force")
    store.delete(["config.json"])
    export(run_of("Lora"), location, "--force")
    assert set(store.sizes()) == {LEDGER, "README.md", "adapter_config.json", "adapter_model.safetensors"}


def test_an_export_of_the_first_release_is_replaced(run_of, tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "stored/export-v2", tmp_path / "out")
    files = export(run_of("Lora"), out, "--force")["files"]
    assert set(open_store(str(out)).sizes()) == {LEDGER, "mine.txt", *files}


def test_a_mistake_creates_nothing(run_of, tmp_path):
    (tmp_path / "file").write_text("mine")
    for out, words in {
        "folder": "no transformers model.*\n.*safetensors",
        "m.pt": "or a folder",
        "file": "or a",
    }.items():
        with pytest.raises(UserError, match=words):
            export(run_of("Plain"), tmp_path / out)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
