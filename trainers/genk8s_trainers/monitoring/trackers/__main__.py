"""A tracker's process: reads messages from the worker, one JSON object a line, until an empty line or the end."""

import base64
import json
import logging
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from genk8s_trainers.monitoring.trackers.base import Context, SegmentRecorder
from genk8s_trainers.runs import Run


def serve(tracker_class: str) -> None:
    opening = json.loads(sys.stdin.readline())
    limit = opening["config"]["track"]["close_seconds"]
    threading.Thread(target=_outlive_worker_by, args=(os.getppid(), limit), daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="genk8s-tracker-", ignore_cleanup_errors=True) as scratch:
        context = Context(Run(opening["run"]), opening["attempt"], opening["config"], Path(scratch))
        recorder = SegmentRecorder(pkgutil.resolve_name(tracker_class), context)
        recorder.catch_up()
        for line in sys.stdin:
            # A worker that is killed may leave half a line.
            if not line.endswith("}\n"):
                break
            message = json.loads(line)
            if "scalars" in message:
                recorder.scalars(message["step"], message["scalars"])
            else:
                files = {name: base64.b64decode(content) for name, content in message["files"].items()}
                recorder.previews(message["step"], files)
        recorder.close()


def _outlive_worker_by(worker: int, seconds: float) -> None:
    while os.getppid() == worker:
        time.sleep(1)
    time.sleep(seconds)
    os._exit(1)


def main() -> None:
    # A stop reaches the whole process group, and the worker still has its last step to send.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    own_log = logging.getLogger("genk8s_trainers")
    own_log.addHandler(logging.StreamHandler())
    own_log.setLevel(logging.INFO)
    try:
        serve(sys.argv[1])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
