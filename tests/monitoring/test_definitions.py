"""The alert rules, the dashboards, and what the platform chart makes of them."""

import json
import re
import runpy
import subprocess

import yaml

from genk8s_trainers.monitoring.metrics import AGES, PER_RANK, RUN_WIDE
from tests.support.programs import ROOT, program
from tests.support.prometheus import RULES

ALERTS = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
DASHBOARDS = {path.name: path.read_text() for path in (ROOT / "charts/genk8s/dashboards").glob("*.json")}
METRICS = {f"genk8s_{metric.name}" for metric in (*PER_RANK, *RUN_WIDE)} | {f"genk8s_{age}_age_seconds" for age in AGES}
MANUAL = (ROOT / "docs/monitoring.md").read_text()


def promtool(*arguments):
    subprocess.run([program("promtool"), *arguments], check=True)


def rendered(*options):
    command = [program("helm"), "template", "genk8s", ROOT / "charts/genk8s", "-n", "team", "--set", "bucket=s3://b"]
    documents = yaml.safe_load_all(subprocess.run([*command, *options], check=True, capture_output=True).stdout)
    return {(item["kind"], item["metadata"]["name"]): item for item in documents if item}


def test_each_alert_fires_and_stays_quiet_and_has_advice_in_the_manual():
    cases = ROOT / "tests/monitoring/rule-tests.yaml"
    promtool("check", "rules", "--lint-fatal", RULES)
    promtool("test", "rules", cases)
    tests = [test for group in yaml.safe_load(cases.read_text())["tests"] for test in group["alert_rule_test"]]
    assert len(ALERTS) == 9
    for alert in ALERTS:
        assert {"exp_alerts" in test for test in tests if test["alertname"] == alert["alert"]} == {True, False}
        assert alert["annotations"]["runbook_url"] == f"docs/monitoring.md#{alert['alert'].lower()}"
        assert f"### {alert['alert']}\n" in MANUAL


def test_queries_and_the_manual_name_exactly_the_metrics_that_exist():
    assert set(re.findall(r"genk8s_\w+", RULES.read_text() + "".join(DASHBOARDS.values()))) == METRICS
    assert set(re.findall(r"`(genk8s_\w+)", (ROOT / "docs/reference/metrics.md").read_text())) == METRICS
    assert set(re.findall(r"`(genk8s_\w+)", MANUAL)) <= METRICS


def test_the_committed_dashboards_are_current_and_take_their_data_source_from_a_variable():
    assert runpy.run_path(str(ROOT / "scripts/dashboards.py"))["render"]() == DASHBOARDS, "run `make charts`"
    for text in DASHBOARDS.values():
        panels = [panel for panel in json.loads(text)["panels"] if panel["type"] != "row"]
        assert {panel["datasource"]["uid"] for panel in panels} == {"${datasource}"}


def test_the_chart_provisions_dashboards_scraping_and_alerts(tmp_path):
    assert ("PodMonitor", "genk8s") not in rendered()
    values = "monitoring.labels.release=7,monitoring.alerts.runbook=https://example.com/m"
    objects = rendered("--api-versions", "monitoring.coreos.com/v1", "--set", values)
    boards, monitor = objects["ConfigMap", "genk8s-dashboards"], objects["PodMonitor", "genk8s"]
    assert boards["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert boards["data"] == {f"genk8s-{name}": text for name, text in DASHBOARDS.items()}
    assert (monitor["metadata"]["labels"]["release"], monitor["spec"]["podMetricsEndpoints"][0]["port"]) == (
        "7",
        "metrics",
    )

    rules = objects["PrometheusRule", "genk8s"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    promtool("check", "rules", tmp_path / "rules.yaml")
    for rule in rules["groups"][0]["rules"]:
        assert rule["expr"].count("genk8s_") == rule["expr"].count('{namespace="team"') > 0
        assert rule["annotations"]["runbook_url"].startswith("https://example.com/m#genk8s")
        assert "{{ $labels.run }}" in rule["annotations"]["summary"]


def test_the_shipped_prometheus_config_is_valid_and_the_compose_file_finds_its_parts():
    folder = ROOT / "k8s/monitoring"
    # Debian builds promtool without Kubernetes discovery; `make test-cluster` gives Prometheus the config for pods.
    promtool("check", "config", "--syntax-only", folder / "prometheus-laptop.yaml")
    services = yaml.safe_load((folder / "compose.yaml").read_text())["services"].values()
    sources = [volume.split(":")[0] for service in services for volume in service["volumes"] if volume.startswith(".")]
    assert [(folder / source).exists() for source in sources] == [True] * 5


def test_no_metric_has_a_label_that_prometheus_gives_to_targets():
    """One of the two would be lost or renamed, depending on `honorLabels`."""
    of_targets = {"job", "instance", "namespace", "pod", "node", "container", "endpoint", "service", "cluster"}
    assert of_targets.isdisjoint(metric.label for metric in (*PER_RANK, *RUN_WIDE))
