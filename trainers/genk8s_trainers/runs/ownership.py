"""Telling the files that genk8s wrote in a run from any others, which may lie in the same folders."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.checkpoint_index import CHECKPOINT_KEY
from genk8s_trainers.runs.profiles import PROFILE_KEY
from genk8s_trainers.runs.run import PREVIEW_NAMES, Outcome, preview_name_key
from genk8s_trainers.runs.scores import REPORT_KEY
from genk8s_trainers.store import DamagedError, MissingKeyError, Store
from genk8s_trainers.store.ledger import LEDGER, RECORD_NAME, RECORDS, parse_ledger
from genk8s_trainers.store.records import read_all

_ID = "[0-9a-f]{32}"
_SEGMENT = r"\d{6}-\d{6}"
_BY_NAME = re.compile(
    "|".join(
        (
            r"(run|saved)\.json",
            r"\.probe-[0-9a-f]{16}",
            rf"(.*/)?\.{_ID}\.partial",
            r"attempts/\d{6}/((claim|progress|end|error)\.json|history/\d{6}\.jsonl|logs/rank-\d{5}-\d{6}\.log)",
            CHECKPOINT_KEY.pattern,
            rf"code/({_ID}\.(zip|lock\.json)|genk8s-requirements\.json)",
            r"compiled/v\d+-[0-9a-f]{16}\.bin",
            REPORT_KEY.pattern,
            rf"evaluations/features/v\d+-[0-9a-f]+/{_ID}-[\dx]+\.safetensors",
            r"index/(attempts|checkpoints|snapshots)\.json\.gz",
            rf"jobs/[^/]+/(startup-failure\.json|false-starts/\d+-[^/]*/{_ID})",
            r"jobs/[^/]+/hardware/(checks|findings|evictions)/[^/]+\.json",
            r"jobs/[^/]+/work/[^/]+/(claims|done)/\d{5}(\.after-[0-9a-f]+)?",
            rf"leases/[^/]+/{_ID}\.json",
            rf"{PREVIEW_NAMES}[0-9a-f]{{16}}",
            PROFILE_KEY.pattern,
            rf"script-output/(versions/\d{{6,}}-\d{{9}}\.json|parts/\d+-\d+-\d+-{_ID})",
            r"script-output/nodes/\d+-\d+-(\d+-changes|report)\.json",
            rf"trackers/((wandb|tensorboard)\.json|wandb/{_SEGMENT}\.zip|wandb-synced/{_SEGMENT})",
            rf"trackers/tensorboard/events\.out\.tfevents\.{_SEGMENT}",
        )
    )
)
"""Whatever stores a new kind of file in a run adds its name here, or `genk8s delete` leaves it behind."""
_BY_FIELDS = {
    re.compile(r"jobs/[^/]+\.json"): {field.name for field in dataclasses.fields(Outcome)[:2]},
    re.compile(r"jobs/[^/]+/report\.json"): {"step", "out"},
    re.compile(r"jobs/[^/]+/step\.json"): {"step"},
}
"""A user's file could have one of these names."""
_LARGEST_RECORD_BYTES = 2**24
_PREVIEW = re.compile(r"previews/\d{10}/(.+)", re.DOTALL)
_SAMPLES_LEDGER = re.compile(rf"(samples/(?:.+/)?)(?:{re.escape(LEDGER)}|{re.escape(RECORDS)}{RECORD_NAME.pattern})")


def own_files(store: Store, sizes: Mapping[str, int]) -> set[str]:
    """Those of these keys that genk8s wrote."""
    own = set(filter(_BY_NAME.fullmatch, sizes))
    own |= {key for key in sizes if (match := _PREVIEW.fullmatch(key)) and preview_name_key(match[1]) in sizes}
    records = [(key, fields) for pattern, fields in _BY_FIELDS.items() for key in filter(pattern.fullmatch, sizes)]
    records = [(key, fields) for key, fields in records if sizes[key] <= _LARGEST_RECORD_BYTES]
    own.update(*read_all(lambda record: _if_it_has(store, *record), records))
    own.update(
        *read_all(lambda match: _samples(store, match, sizes), filter(None, map(_SAMPLES_LEDGER.fullmatch, sizes)))
    )
    return own


def vouches_for_others(key: str) -> bool:
    """Whether other files are known as genk8s's only while this one exists."""
    return key.startswith(PREVIEW_NAMES) or bool(_SAMPLES_LEDGER.fullmatch(key))


def _if_it_has(store: Store, key: str, fields: set[str]) -> list[str]:
    with contextlib.suppress(DamagedError):
        if fields <= (store.read_json(key) or {}).keys():
            return [key]
    return []


def _samples(store: Store, ledger: re.Match[str], sizes: Mapping[str, int]) -> list[str]:
    """A ledger, and the samples that it lists and that still have their size."""
    try:
        listed = parse_ledger(store.read(ledger[0]), ledger[0])
    except (MissingKeyError, UserError):
        return []
    present = ((ledger[1] + name, digest) for name, digest in listed.items() if ledger[1] + name in sizes)
    return [ledger[0], *(key for key, digest in present if digest is None or digest[0] == sizes[key])]
