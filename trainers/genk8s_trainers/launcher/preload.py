"""Imported once by the fork server, so that a worker starts in milliseconds instead of seconds."""

import atexit
import gc
import importlib
import os
import signal

# A terminal or Slurm signals every process of the job. The fork server ignores that, because the launcher still needs
# it while workers save.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
# The usual check for a GPU starts CUDA, which a forked process cannot then use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

# Collecting garbage among the objects that these imports create would take a third of their time, and find none.
gc.disable()
for _module in ("launcher.worker_main", "store.s3", "engine.worker", "hardware.check"):
    importlib.import_module(f"genk8s_trainers.{_module}")
# Optimisers import this when they are first used.
importlib.import_module("torch._dynamo")
gc.freeze()
gc.enable()
# The server holds the launcher's output open until it has gone, and taking torch apart would take it a second.
atexit.register(os._exit, 0)
