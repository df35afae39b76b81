"""A classifier fitted to real digits takes the samples for the digits that were asked for."""

import numpy as np
from PIL import Image
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

from genk8s_trainers.data.images.builtin import builtin_images
from quality.bar import Bar, trained
from tests.support.programs import genk8s

COUNT = 1000


def recognised(samples):
    """The share of a folder's digits that an SVM fitted to real ones recognises, and the same of unseen real ones."""
    digits = builtin_images("digits")
    real = digits.pixels[..., 0].reshape(len(digits.labels), -1) / 255
    fitted, unseen, fitted_labels, unseen_labels = train_test_split(real, digits.labels, test_size=0.2, random_state=0)
    classifier = SVC(C=10).fit(fitted, fitted_labels)
    drawn = [np.asarray(Image.open(path).convert("L")).ravel() / 255 for path in sorted(samples.glob("[0-9]*.png"))]
    return classifier.score(drawn, np.arange(len(drawn)) % 10), classifier.score(unseen, unseen_labels)


def judge(folder):
    run = trained("randar", folder / "run")
    genk8s("sample", run, "--count", COUNT, "--out", folder / "samples")
    drawn, real = recognised(folder / "samples")
    yield Bar(f"share recognised of {COUNT} samples (of unseen real digits: {real:.3f})", drawn, at_least=0.9)
