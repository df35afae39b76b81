"""Keeps tests and benchmarks away from the machine's own credentials and clusters."""

import os

from tests.support.programs import ROOT


def isolate(patch, folder):
    """Hide ambient credentials through a `pytest.MonkeyPatch`."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "KUBERNETES_", "WANDB_", "PET_", "HELM_")):
            patch.delenv(name)
    missing = str(folder / "missing")
    settings = {
        "AWS_CONFIG_FILE": missing,
        "AWS_SHARED_CREDENTIALS_FILE": missing,
        "BOTO_CONFIG": missing,
        "AWS_EC2_METADATA_DISABLED": "true",
        # A test that forgets the `bucket` fixture meets a closed port here, not AWS.
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "KUBECONFIG": missing,
        "GENK8S_CACHE": str(folder / "cache"),
        "HF_HUB_CACHE": str(ROOT / ".tools/models"),
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    for name, value in settings.items():
        patch.setenv(name, value)
