"""Families given as `path/to/file.py:Name`: executing the file, and remembering which ones the user pointed to."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from pathlib import Path

from genk8s_trainers.errors import Genk8sError, UserError, unknown
from genk8s_trainers.family.pinning import pinned_spec
from genk8s_trainers.utils.cache_dir import cache_folder

CODE_VARIABLE = "GENK8S_CODE"
"""The folder of uploaded code in a pod, where relative references start."""


def is_reference(name: str) -> bool:
    return name.lower().endswith(".py") or name.rpartition(":")[0].lower().endswith(".py")


def split_reference(reference: str) -> tuple[Path, str]:
    """The file, as an absolute path, and the name in it."""
    file, _, name = reference.rpartition(":")
    if not name.isidentifier() or not file:
        raise UserError(f"{reference} does not say which class to take. Write it as path/to/file.py:Name.")
    path = (Path(os.environ.get(CODE_VARIABLE, "")) / Path(file).expanduser()).resolve()
    if not path.is_file() and not pinned_spec(_module_name(path)):
        raise UserError(f"There is no file {file}. Check the path; a job also needs --code with its folder.")
    return path, name


def load(reference: str) -> tuple[object, str]:
    """The object that a reference names, and the reference with an absolute path."""
    path, name = split_reference(reference)
    module_name = _module_name(path)
    if module_name not in sys.modules:
        _execute(path, module_name)
    found = vars(sys.modules[module_name])
    if name not in found:
        own = [key for key, value in found.items() if getattr(value, "__module__", None) == module_name]
        raise unknown(f"name in {path.name}:", name, own, "Give the Task subclass or the Family after the colon.")
    return found[name], f"{path}:{name}"


def module_of(reference: str) -> str:
    return _module_name(split_reference(reference)[0])


def _module_name(path: Path) -> str:
    return f"genk8s_family_{_digest(str(path))}"


def _execute(path: Path, module_name: str) -> None:
    loader = importlib.machinery.SourceFileLoader(module_name, str(path))
    spec = pinned_spec(module_name) or importlib.util.spec_from_file_location(module_name, path, loader=loader)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    # As for a script, the files beside it can be imported; and as for `python -m`, packages in the project's folder.
    project = Path(os.environ.get(CODE_VARIABLE, "")).resolve()
    if path.is_relative_to(project) and str(project) not in sys.path:
        # After the standard library, but ahead of wheels, as some install a stray `tests` or `utils` package.
        installed = (place for place, folder in enumerate(sys.path) if folder.endswith("-packages"))
        sys.path.insert(next(installed, len(sys.path)), str(project))
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[module_name]
        if isinstance(error, Genk8sError):
            raise
        if isinstance(error, ModuleNotFoundError):
            raise missing_module(str(path), error) from None
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" on line {lines[-1]}" if lines else ""
        message = str(error).partition("\n")[0]
        raise UserError(f"{path} fails{where} with {type(error).__name__}: {message}. Correct it.") from None


def missing_module(file: str, error: ModuleNotFoundError) -> UserError:
    return UserError(f"{file} imports {error.name}, which is not installed here. Install it.")


def remember(name: str, reference: str) -> None:
    """Note that the user pointed to this file, so that a run of its family can be opened without naming it again."""
    folder = cache_folder("families") / name
    # Without a writable home, --family still works.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if not (note := folder / _digest(reference)).exists():
            note.write_bytes(os.fsencode(reference))


def recall(name: str) -> str | None:
    """The remembered reference for a family's name. Of several, the one below the working folder."""
    references = [os.fsdecode(note.read_bytes()) for note in (cache_folder("families") / name).glob("*")]
    files = {reference: Path(reference.rpartition(":")[0]) for reference in sorted(references)}
    present = [reference for reference, file in files.items() if file.is_file()]
    near = [reference for reference in present if files[reference].is_relative_to(Path.cwd())]
    choices = near or present
    if len(choices) > 1:
        raise UserError(f"The run's family {name} may be {choices[0]} or {choices[1]}. Choose with --family.")
    return choices[0] if choices else None


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
