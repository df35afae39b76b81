"""Text to image: samples of coloured digits show the digit and the colour that their prompt asks for.

Training shows each digit in four of six colours. The demo's settings were chosen on the fifth, and the sixth is scored.
"""

import numpy as np
from PIL import Image
from sklearn.svm import SVC

from genk8s_trainers.data.images.builtin import COLOURS, DIGIT_NAMES, builtin_images, colours_of
from quality.bar import Bar, trained
from tests.support.programs import genk8s


def share_as_asked(run, out, turns, count):
    """An SVM that was fitted to the real digits names the digit, and the mean hue of the ink names the colour."""
    pairs = [(digit, colours_of(digit)[turn]) for turn in turns for digit in range(10)]
    prompts = [word for digit, colour in pairs for word in ("--prompt", f"a {colour} {DIGIT_NAMES[digit]}")]
    genk8s("sample", run, "--count", count, "--out", out, *prompts)
    drawn = np.stack([np.asarray(Image.open(path), float) for path in sorted(out.glob("[0-9]*.png"))])
    palette, digits = np.array(list(COLOURS.values()), float), builtin_images("digits")
    hues = (drawn.sum((1, 2)) @ (palette.T / np.linalg.norm(palette, axis=1))).argmax(1)
    greys = drawn.max(3).reshape(count, -1) / palette.max(1)[hues, None]
    named = SVC(C=10).fit(digits.pixels[..., 0].reshape(len(digits.labels), -1) / 255, digits.labels).predict(greys)
    asked = np.array([(digit, list(COLOURS).index(colour)) for digit, colour in pairs])[np.arange(count) % len(pairs)]
    is_digit, is_colour = named == asked[:, 0], hues == asked[:, 1]
    return f"digit {is_digit.mean():.3f}, colour {is_colour.mean():.3f}", (is_digit & is_colour).mean()


def judge(folder):
    run = trained("randar", folder / "run", "sample.seed=1", preset="demo_text")
    parts, share = share_as_asked(run, folder / "seen", range(4), 1000)
    yield Bar(f"share as asked, of pairs that training saw ({parts})", share, at_least=0.85)
    parts, share = share_as_asked(run, folder / "unseen", [5], 500)
    yield Bar(f"share as asked, of pairs that it never saw ({parts})", share, at_least=0.7)
