"""What a job needs in its run before its pods start: the user's code, and the lock of its packages."""

import dataclasses
from pathlib import Path

from genk8s.submission.checks.store import StoreAccess
from genk8s.submission.defaults import Defaults
from genk8s.submission.imports import check_imports
from genk8s.submission.job_spec import JobSpec
from genk8s.submission.requirements import resolve_requirements
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.code_bundle import FOLDER, Code, pack_code, upload_code
from genk8s_trainers.family.requirements_lock import Lock, upload_lock
from genk8s_trainers.store import is_remote, open_store


@dataclasses.dataclass(frozen=True)
class Uploads:
    code: Code | None
    lock: Lock | None

    def store(self, spec: JobSpec) -> None:
        if self.code:
            upload_code(self.code, spec.code_home)
        if self.lock and spec.requirements_file:
            upload_lock(self.lock, spec.code_home, is_latest=spec.task not in ("sample", "eval"))


def gather_uploads(spec: JobSpec, defaults: Defaults, checks_imports: bool) -> Uploads:
    """Raise `UserError` if pods could not install or import what the job needs. Nothing is written."""
    is_platforms = bool(defaults.image_registry) and spec.image == defaults.image(spec.image_kind)
    image = spec.image_kind if is_platforms else None
    code = pack_code(Path(spec.code_folder)) if spec.code_key else None
    if code and code.key != spec.code_key:
        raise UserError(f"A file in {spec.code_folder} changed just now. Submit again; if it is a log, git-ignore it.")
    file, lock = Path(spec.requirements_file) if spec.requirements_file else None, None
    if code or file or _can_read(spec, defaults):
        lock = resolve_requirements(file, spec.code_home, image)
    if code and checks_imports:
        check_imports(code, spec.family_file, image, lock)
    return Uploads(code, lock)


def _can_read(spec: JobSpec, defaults: Defaults) -> bool:
    """A job that uploads nothing may be submitted from a machine that cannot reach its run."""
    access = StoreAccess(defaults.endpoint_for(spec.env))
    return is_remote(spec.code_home) and access.ask(lambda: open_store(spec.code_home, 0).children(f"{FOLDER}/"))
