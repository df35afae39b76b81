"""Text to image."""

import csv
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from genk8s_trainers.data.images.builtin import DIGIT_NAMES, builtin_images, colours_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar import FAMILY, decoding
from genk8s_trainers.families.randar.config import ModelConfig, RandarSampleConfig, TextConfig
from genk8s_trainers.families.randar.generation import generate
from genk8s_trainers.families.randar.model import Transformer
from genk8s_trainers.families.randar.text import NO_TOKEN, CaptionTokenizer
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.inference.sample_input import flag_overrides
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.runs import Run
from genk8s_trainers.viz.images import png
from tests.families.tokenizers import save_stripes
from tests.families.using import command, samples
from tests.support.text_encoder import write_text_encoder
from tests.support.training import train, weights_of

STRIPES = builtin_images("stripes")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_text_encoder(tmp_path_factory.mktemp("t5"))


def train_tiny(out, *settings):
    return train(out, "train.micro_batch=16", *settings, family="randar", preset="tiny").training


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    larger = (
        "model.dim=32",
        "model.initializer_range=0.1",
        *(f"model.{at}_dropout_p=0" for at in ("token", "resid", "ffn")),
    )
    train_tiny(
        folder := tmp_path_factory.mktemp("text"), encoder, *larger, "train.steps=250", "preview.every_steps=250"
    )
    return folder


@pytest.fixture
def parts(encoder):
    torch.manual_seed(0)
    text = TextConfig(encoder.partition("=")[2], prefix=3)
    sizes = ModelConfig(32, 2, 4, multiple_of=16, vocab_size=20, block_size=16, num_classes=1, initializer_range=0.3)
    torch.nn.init.normal_((model := Transformer(sizes, text)).output.weight, std=0.3)
    with torch.no_grad():
        yield model.eval(), CaptionTokenizer(text)


def test_samples_follow_their_prompts_in_turn(run):
    drawn = samples(run, 'sample.prompts=["red rows", "blue columns"]', "sample.cfg_scales=3", indices=range(20))
    corners = np.array([drawn[f"{number:06}.png"][0, 0] for number in range(20)])
    assert (corners.argmax(1) == [0, 2] * 10).mean() >= 0.9


def test_a_prompt_stays_text_and_each_is_drawn(run, tmp_path):
    prompts = ['a, "b": ${c} [d]', "null", "é\n猫", "", *map(str, range(14))]
    words = [word for prompt in prompts for word in ("--prompt", prompt)]
    assert len(command("sample", run, "--out", tmp_path, *words)["files"]) == len(prompts) + 1
    assert load_trained(Run(str(run)), None, flag_overrides(None, prompts)).task.config.sample.prompts == prompts


def test_without_prompts_it_draws_and_previews_the_datas_captions(run):
    turns = load_trained(Run(str(run))).task._turns
    assert set(turns.names(turns.labels(range(16)))) <= set(STRIPES.captions) and len(turns) > 8
    assert len(Run(str(run)).previews()[250]) == 3
    assert command("eval", run, "eval.count=4", "eval.resolution=14")["scores"]["fd_dinov2"] > 0


def test_padding_changes_nothing_and_an_empty_caption_is_the_null_one(parts):
    model, tokenize = parts
    together = model.caption_prefix(tokenize(["red", "blue rows and more", " "]))
    torch.testing.assert_close(together[:1], model.caption_prefix(tokenize(["red"])))
    torch.testing.assert_close(together[2:], model.caption_prefix(torch.full((1, 9), NO_TOKEN)))
    assert not torch.allclose(together[0], together[1])


def test_cached_decoding_gives_the_guided_logits_of_a_whole_pass(parts, monkeypatch):
    (model, tokenize), steps, plain = parts, [], decoding.probabilities
    monkeypatch.setattr(decoding, "probabilities", lambda logits, how: steps.append(logits) or plain(logits, how))
    labels, order = tokenize(["red rows", "blue"]), model.draw_order(2)
    codes = generate(model, RandarSampleConfig(steps=-1, cfg_scales=[3]), labels, order).flatten(1).gather(1, order)
    asked, null = (model.output(model.predict(codes, each, order)) for each in (labels, tokenize(["", ""])))
    torch.testing.assert_close(torch.cat(steps, 1), null + 3 * (asked - null), rtol=1e-4, atol=1e-4)


def write_captioned(folder, form, count=12):
    rows = [(f"{n:02}.png", png(STRIPES.pixels[n]), STRIPES.captions[n]) for n in range(count)]
    folder.mkdir()
    if form == "parquet":
        images = [{"bytes": content, "path": name} for name, content, _ in rows]
        pq.write_table(pa.table({"image": images, "text": [row[2] for row in rows]}), folder / "train.parquet")
        return
    files = {name: content for name, content, _ in rows}
    if form == "csv":
        csv.writer(table := io.StringIO()).writerows([("file_name", "caption"), *(row[::2] for row in rows)])
        files["metadata.csv"] = table.getvalue().encode()
    elif form == "jsonl":
        files["metadata.jsonl"] = "\n".join(json.dumps({"file_name": row[0], "text": row[2]}) for row in rows).encode()
    else:
        files |= {name.replace("png", "txt"): caption.encode() for name, _, caption in rows}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    if form == "webdataset":
        with tarfile.open(folder / "000.tar", "w") as archive:
            for name in sorted(files):
                archive.add(folder / name, name)
                (folder / name).unlink()


@pytest.mark.parametrize("form", ["txt", "csv", "jsonl", "parquet", "webdataset"])
def test_it_trains_on_captions_in_any_format(encoder, tmp_path, form):
    write_captioned(tmp_path / "in", form)
    training = train_tiny(tmp_path / "run", encoder, f"data.path={tmp_path / 'in'}", "data.held_out=0", "train.steps=1")
    labels = training.dataset.batch(np.arange(12), np.random.default_rng(0))["labels"]
    assert sorted(training.task._turns.names(labels)) == sorted(STRIPES.captions[:12])


def test_an_image_takes_each_of_its_captions_and_a_resume_is_exact(encoder, tmp_path):
    write_captioned(tmp_path / "in", "txt")
    (tmp_path / "in/00.txt").write_text("red\n\nblue\n")
    settings = encoder, f"data.path={tmp_path / 'in'}", "data.held_out=0", "train.steps=3"
    training = train_tiny(tmp_path / "whole", *settings)
    labels = training.dataset.batch(np.zeros(20, int), np.random.default_rng(0))["labels"]
    assert set(training.task._turns.names(labels)) == {"red", "blue"}
    train_tiny(tmp_path / "resumed", *settings, "train.stop_at=2")
    train_tiny(tmp_path / "resumed", *settings)
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "whole")


def test_flan_t5_trains_and_stays_out_of_checkpoints_and_exports(tmp_path):
    train_tiny(run := tmp_path / "run", "text.encoder=google/flan-t5-small", "train.steps=1")
    command("export", run, "--out", file := tmp_path / "text.safetensors")
    assert not [name for name in read_weights(str(file)).content if ".encoder." in name]
    command("import", "randar", "--weights", file, "--out", tmp_path / "again", f"tokenizer.path={run}")
    with pytest.raises(UserError, match="--prompt"):
        samples(tmp_path / "again")
    ours, again = (
        samples(each, "sample.prompts=a cat", "sample.steps=6", "sample.cfg_scales=2")
        for each in (run, tmp_path / "again")
    )
    np.testing.assert_equal(ours, again)


def test_mistakes_are_refused_with_the_fix(run, encoder, tmp_path):
    save_stripes(tmp_path / "bare")
    with pytest.raises(UserError, match=r"have no captions.*\.txt"):
        train_tiny(tmp_path / "a", encoder, f"data.path={tmp_path / 'bare'}")
    with pytest.raises(UserError, match="is a dinov2 model"):
        train_tiny(tmp_path / "b", "text.encoder=facebook/dinov2-small")
    with pytest.raises(UserError, match="has no classes"):
        samples(run, "sample.classes=rows")
    with pytest.raises(UserError, match="takes no prompt"):
        FAMILY.resolve("tiny", None, ["sample.prompts=a cat"])
    train(tmp_path / "jump", "train.steps=1", family="jump", preset="tiny")
    with pytest.raises(UserError, match="Leave out --prompt"):
        command("sample", tmp_path / "jump", "--prompt", "a cat", "--out", tmp_path / "out")


def test_the_coloured_digits_hold_two_colours_of_each_digit_back():
    seen = {tuple(caption.split()[1:3]) for caption in builtin_images("coloured_digits").captions}
    assert seen == {(colour, DIGIT_NAMES[digit]) for digit in range(10) for colour in colours_of(digit)[:4]}


@pytest.mark.parametrize("size", ["l_0.3b", "xl_0.7b"])
def test_the_papers_recipe_differs_from_the_released_one_in_rate_and_crops(size):
    paper, released = (FAMILY.resolve(f"randar_{size}_{kind}") for kind in ("paper", "llamagen"))
    assert (paper.schedule.name, paper.data.crop) == ("constant", "ten-crop")
    assert (paper.model, paper.optim, paper.train) == (released.model, released.optim, released.train)


def test_what_the_encoder_cannot_read_is_refused_in_captions_and_named_in_prompts(run, encoder, tmp_path, caplog):
    write_captioned(tmp_path / "in", "txt")
    for file in (tmp_path / "in").glob("*.txt"):
        file.write_text("红色的方块 red")
    with pytest.raises(UserError, match="cannot read 62% of the captions"):
        train_tiny(tmp_path / "run", encoder, f"data.path={tmp_path / 'in'}")
    samples(run, "sample.prompts=red,猫,red red red", "text.max_tokens=2")
    assert [record.args for record in caplog.records if record.levelname == "WARNING"] == [
        ("'猫'",),
        ("'red red red'",),
    ]
