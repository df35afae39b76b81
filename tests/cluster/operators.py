"""Runs the stand-ins for Kubeflow's operators in one namespace.

python -m tests.cluster.operators KUBECONFIG NAMESPACE
"""

import sys
import threading
import time
import traceback

from tests.cluster.api import Api, RefusedError
from tests.cluster.pytorch_operator import PyTorchJob
from tests.cluster.trainer_operator import TrainJob

CONTROLLERS = {"pytorchjobs": PyTorchJob, "trainjobs": TrainJob}


def main(kubeconfig, namespace):
    changed = threading.Event()

    def watch(plural):
        api = Api(kubeconfig)
        while True:
            for _ in api.watch(plural, namespace):
                changed.set()
            time.sleep(5)

    for plural in (*CONTROLLERS, "pods", "jobs"):
        threading.Thread(target=watch, args=[plural], daemon=True).start()
    api = Api(kubeconfig)
    while True:
        changed.clear()
        for plural, controller in CONTROLLERS.items():
            for manifest in api.list(plural, namespace):
                if "deletionTimestamp" not in manifest["metadata"]:
                    try:
                        controller(api, manifest).reconcile()
                    except RefusedError:
                        traceback.print_exc()
        time.sleep(0.2)
        changed.wait(5)


if __name__ == "__main__":
    main(*sys.argv[1:])
