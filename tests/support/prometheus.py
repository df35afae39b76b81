"""A real Prometheus, with the project's alert rules."""

import contextlib
import dataclasses
import json
import urllib.error
import urllib.parse
import urllib.request

import yaml

from tests.support.programs import ROOT, free_port, program, running, wait_for

RULES = ROOT / "charts/genk8s/alerts/rules.yaml"


@dataclasses.dataclass
class Prometheus:
    url: str

    def get(self, path, **parameters):
        request = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.urlopen(request, timeout=30) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"Prometheus refused {parameters}: {error.read().decode()}") from None

    def query(self, expression, **parameters):
        """The series that an instant query returns, as (labels, value) pairs."""
        result = self.get("query", query=expression, **parameters)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def targets(self):
        """The targets being scraped, each with its `labels`, `health` and `lastError`."""
        return self.get("targets")["activeTargets"]


def scrape_ports(*ports):
    """The scrape config for runs on this machine."""
    return {"job_name": "genk8s", "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in ports]}]}


def scrape_pods(kubeconfig, namespace):
    """The scrape config that the project ships, pointed at one namespace of a test cluster."""
    (config,) = yaml.safe_load((ROOT / "k8s/monitoring/prometheus-pods.yaml").read_text())["scrape_configs"]
    config["kubernetes_sd_configs"][0] |= {"kubeconfig_file": str(kubeconfig), "namespaces": {"names": [namespace]}}
    return config


@contextlib.contextmanager
def start_prometheus(folder, *scrape_configs):
    """Scrape every second. The first targets appear about five seconds after the start."""
    address = f"127.0.0.1:{free_port()}"
    often = [each | {"scrape_interval": "1s"} for each in scrape_configs]
    config = {"rule_files": [str(RULES)], "scrape_configs": often}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    command = [
        program("prometheus"),
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'prometheus-data'}",
        f"--web.listen-address={address}",
    ]

    def is_ready():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/-/ready", timeout=5):
            return True
        return False

    with running(command, folder / "prometheus.log"):
        wait_for(is_ready, "Prometheus")
        yield Prometheus(f"http://{address}")
