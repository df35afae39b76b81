import numpy as np
import pytest
from PIL import Image

from genk8s_trainers.data.images.builtin import builtin_images
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar import outputs
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.runs import Run
from tests.families.using import command, samples
from tests.support.training import train

IMAGE = builtin_images("stripes").pixels[2]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(out, "train.steps=2", family="randar", preset="tiny")
    return out


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).save("in.png")
    return "sample.input=in.png"


@pytest.fixture
def calls(monkeypatch):
    """The labels and the scales of each batch that is generated."""
    seen, generate = [], outputs.generate

    def record(model, settings, labels):
        seen.append((labels.tolist(), settings.cfg_scales))
        return generate(model, settings, labels)

    monkeypatch.setattr(outputs, "generate", record)
    return seen


def redrawn(run, *overrides):
    """The pixels in which any of many samples differs from the input."""
    return (samples(run, "sample.npz=true", *overrides, indices=range(16))["samples.npz"]["arr_0"] != IMAGE).any((0, 3))


def test_samples_come_in_batches_with_the_classes_in_turn(run, calls):
    drawn = samples(run, "sample.batch=2", "sample.classes=checks,0,blocks", "sample.npz=true", indices=range(4, 9))
    assert [labels for labels, _ in calls] == [[0, 3], [2, 0], [3]]
    assert list(drawn) == [*(f"00000{number}.png" for number in range(4, 9)), "grid.png", "samples.npz"]
    np.testing.assert_array_equal(drawn["samples.npz"]["arr_0"], list(drawn.values())[:5], strict=True)


def test_a_sweep_moves_the_last_scale(run, calls):
    trained = load_trained(Run(str(run)))
    for guidance in (3.5, None):
        trained.task.draw_pictures(trained.model, np.arange(3, 6), guidance)
    assert calls == [([3, 0, 1], [1, 3.5]), ([3, 0, 1], [1, 2])]


@pytest.mark.parametrize(("setting", "side"), [("sample.extrapolate=true", 16), ("sample.size=12", 12)])
def test_larger_samples(run, setting, side):
    assert samples(run, setting)["000000.png"].shape == (side, side, 3)


def test_inpainting_draws_just_the_cells_that_a_box_touches(run, image):
    expected = np.zeros((8, 8), bool)
    expected[0:4, 2:6] = True
    np.testing.assert_array_equal(redrawn(run, image, "sample.box=3,0,5,3"), expected)


@pytest.mark.parametrize("form", ["1", "L", "RGB", "16-bit", "clear", "larger"])
def test_a_mask_is_read_however_it_was_saved(run, image, form):
    marks, expected = np.zeros((8, 8), np.uint8), np.zeros((8, 8), bool)
    marks[7, 0], expected[6:, :2] = 255, True
    others = {
        "16-bit": marks * np.uint16(257),
        "clear": np.dstack([marks * 0, ~marks]),
        "larger": marks.repeat(3, 0).repeat(3, 1),
    }
    (Image.fromarray(others[form]) if form in others else Image.fromarray(marks).convert(form)).save("mask.png")
    np.testing.assert_array_equal(redrawn(run, image, "sample.mask=mask.png"), expected)


def test_outpainting_keeps_a_wide_image_whole(run, image):
    wide = np.hstack([IMAGE, IMAGE[:, :4]])
    Image.fromarray(wide).save("in.png")
    command("sample", run, "--input", "in.png", "--count", 1, "--out", "out", "sample.extend=3,2,8,0")
    drawn = np.asarray(Image.open("out/000000.png"))
    assert drawn.shape == (10, 24, 3)
    np.testing.assert_array_equal(drawn[2:, 4:16], wide)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "what to draw"),
        (["sample.box=0,0,9,4"], "within 8x8"),
        (["sample.box=0,0"], "four numbers"),
        (["sample.extend=0,0,9999,0"], "over 64 times"),
        (["sample.extend=0,0,999999999,0"], "at most"),
        (["sample.mask=absent.png"], "nothing at absent.png"),
        (["sample.mask=."], "not one image"),
        (["sample.mask=wide.png"], "mask is 16x8"),
        (["sample.mask=black.png"], "all light or all dark"),
        (["sample.box=0,0,2,2", "model.position_order=raster"], "raster order"),
        (["sample.box=0,0,2,2", "sample.classes=colums"], "Did you mean 'columns'"),
    ],
)
def test_mistakes_are_explained(run, image, settings, message):
    Image.new("L", (16, 8)).save("wide.png")
    Image.new("L", (8, 8)).save("black.png")
    with pytest.raises(UserError, match=message):
        samples(run, image, *settings)
