"""FID, sFID and IS against torch-fidelity. The published weights cannot be fetched here, so these are made up."""

import io
import json
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from genk8s_trainers.config import EvalConfig
from genk8s_trainers.errors import UserError
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.runs import Run
from genk8s_trainers.scoring.distances import Gaussian, frechet_distance, inception_score
from genk8s_trainers.scoring.inception import LIBRARY, library_module, load_inception
from genk8s_trainers.scoring.reference import Reference
from genk8s_trainers.store import open_store
from tests.support.programs import ROOT, invoke


def theirs(name):
    # Their metrics import helpers for loading images, which need torchvision and which the arithmetic never calls.
    with mock.patch.dict(sys.modules, {"torch_fidelity.utils": mock.Mock()}):
        return library_module(name)


def their_fid(first, second):
    fid = theirs("metric_fid")
    statistics = (fid.fid_features_to_statistics(features.double()) for features in (first, second))
    return fid.fid_statistics_to_metric(*statistics, verbose=False)[fid.KEY_METRIC_FID]


def their_is(logits):
    return theirs("metric_isc").isc_features_to_metric(logits, splits=1)["inception_score_mean"]


def their_network(file, *features):
    return theirs("feature_extractor_inceptionv3").FeatureExtractorInceptionV3("inception", list(features), file)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    torch.save({}, empty := io.BytesIO())
    with mock.patch.object(torch.nn.Module, "load_state_dict"):
        network = their_network(io.BytesIO(empty.getvalue()), "2048")
    for name, parameter in network.named_parameters():
        if name.endswith("conv.weight"):
            torch.nn.init.kaiming_normal_(parameter)
    # Otherwise all images would have the same classes, and IS would be 1 however it was computed.
    network.fc.weight.mul_(50)
    torch.save(network.state_dict(), file := tmp_path_factory.mktemp("inception") / "made-up.pth")
    return str(file)


def scored(run, *settings):
    return json.loads(invoke("eval", run, "--json", "eval.count=4", "eval.held_out_count=0", *settings).stdout)


def test_the_arithmetic_is_the_librarys():
    torch.manual_seed(0)
    first, second = torch.randn(300, 24) @ torch.randn(24, 24), torch.randn(200, 24) + 1
    assert frechet_distance(first, second) == pytest.approx(their_fid(first, second))
    assert frechet_distance(Gaussian.of(first.mean(0), first.T.cov()), second) == pytest.approx(
        their_fid(first, second)
    )
    assert inception_score(first) == pytest.approx(their_is(first))


def test_images_that_are_sorted_by_class_have_the_score_of_mixed_ones():
    assert inception_score(1e4 * torch.eye(4).repeat_interleave(500, 0), chunk=500) == pytest.approx(4, rel=0.01)


def test_eval_gives_the_librarys_scores_of_its_images(painted, weights, bucket, tmp_path, monkeypatch):
    real, drawn = torch.randint(256, (2, 4, 8, 8, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    drawn = drawn // torch.tensor([1, 2, 3, 4], dtype=torch.uint8).view(4, 1, 1, 1)
    network, spatial = their_network(weights, "2048", "logits_unbiased"), []
    network.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, out: spatial.append(out[:, :7].permute(0, 2, 3, 1)))
    (real_pool, _), (pool, logits) = (network(pixels.permute(0, 3, 1, 2)) for pixels in (real, drawn))
    real_spatial, drawn_spatial = (features.flatten(1) for features in spatial)
    monkeypatch.setattr(load_trained(Run(str(painted))).task.__class__, "draw_pictures", lambda *_: drawn)

    np.savez(file := io.BytesIO(), real.numpy())
    open_store(bucket).write("images.npz", file.getvalue())
    scores = scored(painted, f"eval.inception={weights}", f"eval.reference={bucket}/images.npz")["scores"]
    # Four images span few directions. In those the library's eigenvalues are quick, and have little rounding.
    for name, pair in {"fid": (real_pool, pool), "sfid": (real_spatial, drawn_spatial)}.items():
        axes = torch.linalg.qr(torch.cat(pair).double().T).Q
        assert scores[name] == pytest.approx(their_fid(*(each.double() @ axes for each in pair)), rel=1e-4)
    assert scores["inception_score"] == pytest.approx(their_is(logits), rel=1e-4) != pytest.approx(1, rel=1e-3)
    assert {"fd_dinov2", "inception_precision", "inception_recall"} < scores.keys()

    np.savez(tmp_path / "stated.npz", mu=pool.mean(0) + 3, sigma=np.zeros((2048, 2048), np.float32))
    report = scored(painted, f"eval.inception={weights}", f"eval.reference={tmp_path / 'stated.npz'}")
    assert report["scores"].keys() == {"fid", "inception_score"}
    assert report["scores"]["fid"] == pytest.approx(9 * 2048 + float(pool.var(0).sum()), rel=1e-4)


def test_without_whole_weights_there_is_no_score(painted, weights, tmp_path):
    assert "fid" not in scored(painted)["scores"]
    with pytest.raises(UserError, match="needs Inception's weights"):
        EvalConfig(reference="a.npz").check()
    with pytest.raises(UserError, match="nothing at"):
        scored(painted, f"eval.inception={tmp_path / 'none.pth'}")
    torch.save({name: t for name, t in torch.load(weights).items() if name.startswith("Conv")}, tmp_path / "part.pth")
    with pytest.raises(UserError, match="does not hold the Inception network"):
        load_inception(str(tmp_path / "part.pth"))


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"other": np.zeros(1)}, "neither images nor statistics"),
        ({"arr_0": np.zeros((4, 3, 8, 8), np.uint8)}, r"uint8 \[4, 3, 8, 8\]"),
        ({"mu": np.zeros(2048)}, "not those of 2048 features"),
        ({"arr_0": np.array([{}])}, "not a whole .npz"),
    ],
)
def test_a_wrong_reference_is_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=words):
        Reference(str(tmp_path / "a.npz"))


def test_the_advice_names_the_version_that_is_installed():
    assert LIBRARY in (ROOT / "images/without-dependencies.txt").read_text().splitlines()
