import pytest

from tests.support.programs import wait_for
from tests.support.prometheus import scrape_pods, start_prometheus

pytestmark = pytest.mark.cluster

TARGET_LABELS = ("container", "endpoint", "service", "app", "cluster", "location", "project_id", "prometheus")


def test_prometheus_finds_the_workers_by_their_labels(bare_researcher, brake, tmp_path):
    researcher = bare_researcher
    researcher.submit("watched", "--nodes", "2", "--kind", "job", *brake.options)
    shipped = scrape_pods(researcher.api.kubeconfig, researcher.namespace)
    # Installations also attach the pod's own labels, and those that the operator and Google's collector reserve.
    more = [{"action": "labelmap", "regex": "__meta_kubernetes_pod_label_(.+)"}]
    more += [{"target_label": name, "replacement": "target"} for name in TARGET_LABELS]
    either_way = [
        shipped | {"job_name": name, "honor_labels": honors, "relabel_configs": shipped["relabel_configs"] + more}
        for name, honors in (("honoring", True), ("overriding", False))
    ]
    with start_prometheus(tmp_path, shipped, *either_way) as prometheus:
        steps = f'genk8s_step{{job="genk8s", namespace="{researcher.namespace}", run="watched", family="randar"}} > 0'
        wait_for(lambda: len(prometheus.query(steps)) == 2, "both ranks", 240, pause=1)
        assert {labels["rank"] for labels, _ in prometheus.query(steps)} == {"0", "1"}
        workers = {pod["metadata"]["name"] for pod in researcher.pods("watched")}
        assert {target["labels"]["pod"] for target in prometheus.targets()} == workers

        def labels_agree():
            found = [labels for labels, _ in prometheus.query('{__name__=~"genk8s_.+"}')]
            assert not [name for labels in found for name in labels if name.startswith("exported_")]
            honoring, overriding = (
                {frozenset((labels | {"job": ""}).items()) for labels in found if labels["job"] == config["job_name"]}
                for config in either_way
            )
            return honoring == overriding and {dict(labels).get("rank") for labels in honoring} >= {"0", "1"}

        wait_for(labels_agree, "the same series with and without honor_labels", 240, pause=1)
