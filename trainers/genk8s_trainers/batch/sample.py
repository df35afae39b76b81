"""`genk8s sample` as a job. Its parts depend on the count alone, so any number of pods draw the same samples."""

import collections
import dataclasses
import io
import json
import mmap
import re
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from genk8s_trainers.batch.shared_job import Report, SharedJob, StoredModel
from genk8s_trainers.config.schema import MAX_SAMPLES
from genk8s_trainers.distributed.work_sharing import MOST_PARTS, Sharing, even_ranges
from genk8s_trainers.engine.previews import evaluating
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.task import File
from genk8s_trainers.errors import UserError
from genk8s_trainers.inference.load import Trained
from genk8s_trainers.inference.samples import open_ledger
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import Store, open_store
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.progress import LoggedProgress

_JOINED = (".npz", ".csv")


@dataclasses.dataclass
class Sample:
    model: StoredModel
    shared_dir: str
    count: int | None
    """None takes the family's usual count."""
    out: str

    def __post_init__(self) -> None:
        if self.count is not None and not 1 <= self.count <= MAX_SAMPLES:
            raise UserError(f"--count must be between 1 and {MAX_SAMPLES:,}, not {self.count}.")

    def __call__(self) -> Report:
        return SharedJob(self.shared_dir).hold(self.model, self._sample)

    def _sample(self, trained: Trained, sharing: Sharing) -> Report:
        task, out, progress = trained.task, open_store(self.out, RETRY_SECONDS), LoggedProgress("Drew", "samples")
        count, size = self.count or task.usual_count(), task.config.sample.batch
        batches = even_ranges(-(-count // size), MOST_PARTS)
        parts = [range(part.start * size, min(part.stop * size, count)) for part in batches]
        has_folders = len(parts) > 1 and not task.has_distinct_parts()
        ledger = open_ledger(task, out)

        def files_of(number: int) -> Iterator[File]:
            for name, content in task.sample_part(trained.model, parts[number]):
                if has_folders and name.endswith(_JOINED):
                    # The joined file is written last. Its name is checked now, so that a clash does not fail the job
                    # only at its end.
                    ledger.check_free([name])
                yield f"part-{number:05d}/{name}" if has_folders else name, content

        def draw(number: int) -> bytes:
            seed_all(task.config.sample.seed, "sample", number)
            with evaluating(trained.model):
                keys = ledger.write(files_of(number))
            progress(parts[number].stop, count)
            return json.dumps(keys).encode()

        keys = [key for part in sharing.map("samples", len(parts), draw) for key in json.loads(part)]
        if not keys:
            raise UserError("No part gave a file. The warnings in the log say why; correct --input.")
        arrays = collections.defaultdict(list)
        for key in keys:
            if has_folders and key.endswith(_JOINED):
                arrays[key.partition("/")[2]].append(key)
        whole = [name for name, pieces in arrays.items() if len(pieces) == len(parts)]

        def join(number: int) -> bytes:
            name = whole[number]
            pieces = arrays[name]
            ledger.write(
                [(name, _join_tables(out, pieces) if name.endswith(".csv") else _join_arrays(out, pieces, name))]
            )
            return b""

        def finish(_: int) -> bytes:
            ledger.finish([*keys, *whole])
            return b""

        sharing.map("arrays", len(whole), join)
        sharing.map("ledger", 1, finish)
        return {"step": trained.step, "out": out.url, "files": len(keys) + len(whole)}

    @staticmethod
    def describe(report: Report) -> str:
        return f"Wrote {counted(report['files'], 'file')} from step {report['step']} to {report['out']}"


def _join_tables(store: Store, pieces: list[str]) -> memoryview:
    """One CSV of the parts' rows, under the header that each of them has."""
    joined = bytearray()
    for piece in pieces:
        content = store.read(piece)
        # A name in quotes may hold a line break.
        joined += re.sub(rb'\A(?:[^"\n]|"[^"]*")*+\n', b"", content) if joined else content
    return memoryview(joined)


def _join_arrays(store: Store, pieces: list[str], key: str) -> memoryview:
    """One .npz of the parts' arrays, end to end, as ADM's evaluator wants. It may be larger than a pod's memory."""

    def read(piece: str) -> Any:
        return np.load(io.BytesIO(store.read(piece)), allow_pickle=False)

    layouts = collections.defaultdict(list)
    for piece in pieces:
        for name, array in read(piece).items():
            layouts[name].append((array.dtype, array.shape))
    with tempfile.TemporaryFile() as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, found in layouts.items():
                dtype, shape = found[0]
                if not shape or [(kind, axes[1:]) for kind, axes in found] != [(dtype, shape[1:])] * len(pieces):
                    raise UserError(f"{name} in {key} cannot be joined along its first axis. Use the parts' files.")
                header: dict[str, Any] = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False}
                header["shape"] = (sum(axes[0] for _, axes in found), *shape[1:])
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    for piece in pieces:
                        member.write(read(piece)[name].tobytes())
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
