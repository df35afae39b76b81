import pytest

from genk8s_trainers.runs import Run
from tests.cluster.researcher import SMALL
from tests.support.programs import invoke, wait_for

pytestmark = pytest.mark.cluster


def test_a_sweep_survives_a_deleted_pod_and_is_scaled(bare_researcher, brake):
    researcher, out = bare_researcher, f"{bare_researcher.bucket}/runs/rates"
    search = ["--vary", "optim.lr=0,0.001,0.01", "--metric", "loss", "--halving", "--rungs", 2]
    invoke(
        "submit",
        "sweep",
        "randar",
        "--name",
        "rates",
        "--preset",
        "tiny",
        *SMALL,
        *search,
        *brake.options,
        "train.steps=60",
    )

    def training(status):
        return (status.sweep or {}).get("counts", {}).get("running"), (status.sweep or {}).get("steps", 0) > 1

    researcher.wait("rates", lambda status: training(status) == (1, True))
    (pod,) = researcher.pods("rates")
    researcher.api.delete("pods", researcher.namespace, pod["metadata"]["name"])
    invoke("scale", "rates", 2)
    # Until it has left, the deleted pod's trial counts as running too.
    wait_for(
        lambda: pod["metadata"]["uid"] not in [each["metadata"]["uid"] for each in researcher.pods("rates")],
        "it to leave",
    )
    researcher.wait("rates", lambda status: training(status) == (2, True))
    assert "trials:      2 running, 1 waiting" in invoke("status", "rates").stdout
    brake.set()

    best = researcher.wait("rates", lambda status: status.state == "finished").sweep["best"]
    assert (best["settings"], best["step"], best["run"]) == ({"optim.lr": 0.01}, 60, f"{out}/trials/002")
    first, second = Run(f"{out}/trials/000").attempts()
    assert (first.cause, second.progress.start_step, second.progress.step) == ("preempted", first.progress.step, 30)
    assert "The best is trial 002" in invoke("logs", "rates").stdout
    assert "1 stopped" in invoke("cancel", "rates").stdout
    assert "[trial 002]" in invoke("logs", "rates").stdout
