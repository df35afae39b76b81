"""Weights & Biases: one W&B run for all attempts, sent live or kept in the store for `genk8s sync`."""

import html
import io
import logging
import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import wandb

from genk8s_trainers.monitoring.trackers.base import IMAGES, TEXTS, Context, Tracker
from genk8s_trainers.secrets import mask, mask_values

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20.0
VIDEOS: dict[str, Literal["mp4", "webm"]] = {".mp4": "mp4", ".webm": "webm"}


class WandbTracker(Tracker):
    name = "wandb"

    def __init__(self, context: Context, run_id: str) -> None:
        super().__init__(context, run_id)
        # The client writes below the home folder unless told otherwise, and a pod's may be read-only.
        for variable in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            os.environ.setdefault(variable, str(context.scratch))
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        self._run: wandb.Run | None = None
        if os.environ.get("WANDB_MODE", "online") == "online":
            self._connect()
        self._live = self._run is not None

    def delivered_step(self) -> int:
        return int(self._run.summary.get("global_step", -1)) if self._run else -1

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        # With `step=`, W&B would drop the steps that a restart does again.
        self._run = self._run or self._start("offline")
        self._run.log({**values, "global_step": step})

    def previews(self, step: int, files: Mapping[str, bytes]) -> None:
        media = {f"previews/{name}": self._media(name, content) for name, content in files.items()}
        self.scalars(step, {name: item for name, item in media.items() if item is not None})

    def end_segment(self, label: str) -> dict[str, bytes] | None:
        if self._live or self._run is None:
            return None
        folder = Path(self._run.dir).parent
        self.close()
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in (*folder.glob("*.wandb"), *folder.glob("files/**/*")):
                archive.write(path, path.relative_to(folder))
        shutil.rmtree(folder)
        return {f"{label}.zip": packed.getvalue()}

    def close(self) -> None:
        if self._run:
            self._run.finish()
            self._run = None

    def _connect(self) -> None:
        try:
            self._run = self._start("online")
        except wandb.Error as error:
            reason = str(error).strip().partition("\n")[0]
            log.warning("Recording offline, for `genk8s sync`, because W&B did not take the run: %s", reason)
            wandb.teardown()
        else:
            log.info("Recording at %s", self._run.url)

    def _start(self, mode: Literal["online", "offline"]) -> wandb.Run:
        track = self.context.config["track"]
        run = wandb.init(
            id=self.run_id,
            resume="allow",
            mode=mode,
            project=track["wandb_project"] or os.environ.get("WANDB_PROJECT") or "genk8s",
            entity=track["wandb_entity"],
            group=track["wandb_group"],
            name=os.environ.get("WANDB_NAME") or self.context.run.name,
            dir=self.context.scratch,
            # What the client would collect describes this helper process, not the training.
            settings=wandb.Settings(
                init_timeout=CONNECT_SECONDS,
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        run.config.update(mask_values(self.context.config), allow_val_change=True)
        run.define_metric("global_step")
        run.define_metric("*", step_metric="global_step")
        return run

    def _media(self, name: str, content: bytes) -> object | None:
        kind = Path(name).suffix.lower()
        if kind in TEXTS:
            return wandb.Html(f"<pre>{html.escape(mask(content.decode(errors='replace')))}</pre>")
        if kind not in (*IMAGES, *VIDEOS):
            return None
        path = self.context.scratch / "previews" / Path(name).name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        return wandb.Image(str(path)) if kind in IMAGES else wandb.Video(str(path), format=VIDEOS[kind])
