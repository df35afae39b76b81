"""A classifier fitted to real digits takes the samples for the digits that were asked for."""

from benchmarks.demo import COUNT, recognised
from quality.bar import Bar
from tests.support.programs import genk8s


def judge(run, folder):
    genk8s("sample", run, "--count", COUNT, "--out", folder / "samples")
    drawn, real = recognised(folder / "samples")
    yield Bar(f"share recognised of {COUNT} samples (of unseen real digits: {real:.3f})", drawn, at_least=0.9)
