"""Imported once by the fork server, so that a worker starts in milliseconds instead of seconds."""

import importlib
import os
import signal

# The launcher decides when its helpers end, also where a signal goes to every process of the job.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
# The usual check for a GPU starts CUDA, which a forked process cannot then use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

# Optimisers import torch._dynamo when they are first used.
for _module in ("genk8s_trainers.launcher.child", "genk8s_trainers.engine.worker", "torch._dynamo"):
    importlib.import_module(_module)
