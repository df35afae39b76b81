"""What `make demo` trains: its time, and how many samples a classifier takes for the digit that was asked for."""

import time

import numpy as np
from PIL import Image
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

from genk8s_trainers.builtin_pictures import builtin_pictures
from tests.support.programs import genk8s

COUNT = 1000


def recognised(samples):
    """The share of a folder's digits that an SVM fitted to real ones recognises, and the same of unseen real ones."""
    digits = builtin_pictures("digits")
    real = digits.pixels[..., 0].reshape(len(digits.labels), -1) / 255
    fitted, unseen, fitted_labels, unseen_labels = train_test_split(real, digits.labels, test_size=0.2, random_state=0)
    classifier = SVC(C=10).fit(fitted, fitted_labels)
    drawn = [np.asarray(Image.open(path).convert("L")).ravel() / 255 for path in sorted(samples.glob("[0-9]*.png"))]
    return classifier.score(drawn, np.arange(len(drawn)) % 10), classifier.score(unseen, unseen_labels)


def measure(folder):
    begun = time.perf_counter()
    genk8s("run", "randar", "--out", folder / "run")
    yield "Training", f"{time.perf_counter() - begun:.0f} s"
    genk8s("sample", folder / "run", "--count", COUNT, "--out", folder / "samples")
    drawn, real = recognised(folder / "samples")
    yield f"Recognised, of {COUNT} samples", f"{drawn:.1%} (unseen real digits: {real:.1%})"
