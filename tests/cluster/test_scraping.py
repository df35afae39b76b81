import pytest

from tests.support.programs import wait_for
from tests.support.prometheus import scrape_pods, start_prometheus

pytestmark = pytest.mark.cluster


def test_prometheus_finds_the_workers_by_their_labels(bare_researcher, brake, tmp_path):
    researcher = bare_researcher
    researcher.submit("watched", "--nodes", "2", "--kind", "job", *brake.options)
    with start_prometheus(tmp_path, scrape_pods(researcher.api.kubeconfig, researcher.namespace)) as prometheus:
        steps = f'genk8s_step{{namespace="{researcher.namespace}", run="watched", family="randar"}} > 0'
        wait_for(lambda: len(prometheus.query(steps)) == 2, "both ranks", 240, pause=1)
        assert {labels["rank"] for labels, _ in prometheus.query(steps)} == {"0", "1"}
        workers = {pod["metadata"]["name"] for pod in researcher.pods("watched")}
        assert {target["labels"]["pod"] for target in prometheus.targets()} == workers
