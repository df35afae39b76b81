"""Distillation. The original has no vectors for it, so the loss is held to flows whose solutions are known."""

import shutil

import pytest
import torch

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr import FAMILY
from genk8s_trainers.families.flowsr.config import DistillConfig
from genk8s_trainers.families.flowsr.losses import distillation_losses
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.inputs import check_inputs
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.runs import Run
from tests.families.using import command, samples
from tests.support.training import train, weights_of


def train_tiny(out, *settings):
    train(out, "metrics.port=null", "train.micro_batch=8", *settings, family="flowsr", preset="tiny")
    return out


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("teacher"), "checkpoint.keep_steps=20")


@pytest.fixture(scope="module")
def student(teacher, tmp_path_factory):
    return train_tiny(
        tmp_path_factory.mktemp("student"), f"distill.teacher={teacher}", "train.steps=4", "optim.lr=1e-3"
    )


def growth_losses(student, **settings):
    """For the teacher dx/dt = x, whose solution is start e^t."""
    start, draws = torch.full((50, 1, 1, 1), 2.0, dtype=torch.float64), torch.linspace(0, 1, 50, dtype=torch.float64)
    return distillation_losses(student, lambda x, _: x, start, draws, DistillConfig(**settings), "l1")


def solution(start, times):
    return start * (times.expm1() / times).view(-1, 1, 1, 1)


def test_the_true_solution_has_only_the_solvers_error():
    rk2, euler = (growth_losses(solution, teacher_solver=name)["distil_loss"] for name in ("rk2", "euler"))
    assert 30 * rk2 < euler < growth_losses(lambda start, _: start)["distil_loss"] / 5


def test_the_other_terms_are_the_papers():
    terms = growth_losses(lambda start, _: 3 * start, teacher_solver="euler")
    times = torch.linspace(0.01, 0.99, 50, dtype=torch.float64)
    assert float(terms["boundary_loss"]) == pytest.approx(0.1 * (6 - 2))
    assert float(terms["align_loss"]) == pytest.approx(0.01 * float(((1 - times) * (4 - 6 * times)).abs().mean()))


def test_a_student_begins_as_its_teachers_average_at_the_step_asked_for(teacher, tmp_path):
    train_tiny(tmp_path, f"distill.teacher={teacher}", "distill.step=20", "optim.lr=0", "train.steps=1")
    ours, theirs = read_weights(str(tmp_path)).content, read_weights(str(teacher), 20).content
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_teacher_stays_as_it_was_and_has_no_dropout(teacher, student):
    held = load_trained(Run(str(student))).model.train().teacher
    x, times = torch.randn(2, 3, 8, 8), torch.rand(2)
    assert torch.equal(held.velocity(x, times, x), load_trained(Run(str(teacher))).model.velocity(x, times, x))


def test_a_student_resumes_exactly_and_samples_when_its_teacher_is_gone(teacher, student, tmp_path):
    settings = f"distill.teacher={shutil.copytree(teacher, tmp_path / 'gone')}", "train.steps=4", "optim.lr=1e-3"
    run = train_tiny(tmp_path / "run", *settings, "train.stop_at=2")
    shutil.rmtree(tmp_path / "gone")
    check_inputs(FAMILY.resolve("tiny", None, settings), Run(str(run)))
    assert weights_of(train_tiny(run, *settings)) == weights_of(student)
    assert (samples(run)["000000.png"] != samples(run, "sample.one_step_t=0")["000000.png"]).any()


def test_eval_measures_the_distance_to_the_teacher(student):
    scores = command("eval", student, "eval.held_out_count=2", "sample.ode_tol=0.05")["scores"]
    assert scores["nfe"] == 1 and scores["loss"] > 0
    assert 0 < scores["teacher_distance"] != scores["teacher_distance_n1"] > 0


def test_an_export_is_the_student_alone(teacher, student, tmp_path):
    command("export", student, "--out", file := tmp_path / "student.safetensors")
    assert read_weights(str(file)).content.keys() == read_weights(str(teacher)).content.keys()
    assert str(teacher).encode() not in file.read_bytes()
    command("import", "flowsr", "--weights", file, "--out", tmp_path / "run", "--preset", "tiny")
    assert (samples(tmp_path / "run")["000001.png"] == samples(student)["000001.png"]).all()


def test_a_wrong_teacher_is_refused_with_the_fix(teacher, student, tmp_path):
    with pytest.raises(UserError, match=r"Add: model\.channel_mult=1.0,1.0 ir\.sigma_pertubation=0.9$"):
        train_tiny(tmp_path / "a", f"distill.teacher={teacher}", "ir.sigma_pertubation=0.2", "model.channel_mult=1")
    with pytest.raises(UserError, match="itself a student"):
        train_tiny(tmp_path / "b", f"distill.teacher={student}")
    with pytest.raises(UserError, match=r"other settings: .*distill\.teacher"):
        train_tiny(student, f"distill.teacher={student}")


@pytest.mark.parametrize(
    ("preset", "teachers"),
    [
        ("dis_fm_ffhq", "ffhq"),
        ("dis_fm_DIV2K", "ir_fm_DIV2K"),
        ("dis_fm_imagenet", "ir_fm_imagenet"),
        ("demo_student", "demo"),
    ],
)
def test_a_students_preset_fits_its_teachers_and_asks_for_one(preset, teachers):
    ours, theirs = FAMILY.resolve(preset), FAMILY.resolve(teachers)
    assert (ours.model, ours.ir, ours.fm_model.use_cond) == (theirs.model, theirs.ir, theirs.fm_model.use_cond)
    with pytest.raises(UserError, match=r"Add distill\.teacher"):
        ours.check_world_size(1)
