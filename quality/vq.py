"""The demo, trained on crops of eight photographs, reconstructs crops that were held out."""

import json

from benchmarks.photographs import cut_photographs
from quality.bar import Bar
from tests.support.programs import genk8s


def settings(folder):
    cut_photographs(folder / "photos")
    return [f"data.path={folder / 'photos'}", "data.held_out=0.1"]


def judge(run, folder):
    scores = json.loads(genk8s("eval", run, "--json", "eval.count=0", "eval.held_out_count=512").stdout)["scores"]
    yield Bar("PSNR of held-out crops, in dB", scores["psnr"], at_least=23)
    yield Bar("share of the codes in use", scores["codebook_usage"], at_least=0.04)
