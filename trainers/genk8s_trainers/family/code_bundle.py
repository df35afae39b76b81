"""A user's code on its way to the pods: packed by the client, kept with the run, and unpacked once on each node."""

import dataclasses
import hashlib
import io
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from pathspec import GitIgnoreSpec

from genk8s_trainers.errors import UserError
from genk8s_trainers.family import from_file
from genk8s_trainers.family.script import find_script
from genk8s_trainers.inputs import fetch
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.secrets import has_private_key, line_of_secret
from genk8s_trainers.store import open_store
from genk8s_trainers.utils.cache_dir import cache_folder
from genk8s_trainers.utils.text import decode_text

MAX_BYTES = 32 * 2**20
MAX_FILES = 10_000
MAX_DEPTH = 64
FOLDER = "code"

# These are left out whatever .gitignore says.
_NEVER = GitIgnoreSpec.from_lines([".git", "__pycache__/", ".*_cache/", ".DS_Store"])
_CREDENTIAL_FOLDER = re.compile(r"\.(aws|azure|docker|gnupg|huggingface|kaggle|kube|oci|ssh|secrets|env|config)")
_CREDENTIAL_FILE = re.compile(
    r"(.*\.)?env|\.env[-._].*|\.envrc|[._]netrc|\.(boto|dockercfg|git-credentials|htpasswd|my\.cnf|npmrc|pgpass|pypirc)"
    r"|\.s3cfg|\.passwd-s3fs|rclone\.conf|kaggle\.json|\..*_history|id_(rsa|dsa|ecdsa|ed25519)[-\w]*(\.bak|\.old)?"
    r"|.*\.(jks|kdbx|key|keystore|keytab|p8|p12|pem|pfx|ppk|tfstate|tfvars)|(.*\.)?kubeconfig([-._].*)?"
    r"|(.*[-_.])?(credentials?|secrets?|passwords?|api[-_]?keys?|access[-_]?keys?)(\.(cfg|conf|csv|ini|json|toml|txt|ya?ml))?"
    r"|(\.|\.?(access|api|auth|github|hf|vault|wandb)[-_.])?token(\.txt|\.json)?|\.?wandb[-_]key(\.txt)?"
    r"|(client_secret|service[-_]account).*\.json"
)
_SOURCES = (".py", ".pyi", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_LEAVE_OUT = "List what the pods do not need in .gitignore; data and weights belong in the bucket."

_Rules = list[tuple[Path, GitIgnoreSpec]]
"""Each .gitignore with its folder, the outermost first."""


@dataclasses.dataclass(frozen=True)
class Code:
    names: list[str]
    archive: bytes
    left_out: list[str] = dataclasses.field(compare=False)
    """The files and folders of keys and credentials."""

    @property
    def key(self) -> str:
        """Named after its content, so that a later submission cannot change the code under a job that runs."""
        return f"{FOLDER}/{_name_of(self.archive)}"


def pack_code(folder: Path) -> Code:
    """The files that git would not ignore, less credentials, as a zip that depends on names and contents alone."""
    if not folder.is_dir():
        raise UserError(f"--code {folder} is not a folder. Give the folder that holds the family's file or the script.")
    root, archive = folder.resolve(), io.BytesIO()
    left_out: list[str] = []
    try:
        files = _within_limits(root, _walk(root, root, _rules_above(root), left_out))
        with zipfile.ZipFile(archive, "w") as packed:
            for name in files:
                if _holds_credentials(root / name, content := (root / name).read_bytes()):
                    left_out.append(name)
                else:
                    packed.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Mend it, or list it in .gitignore.") from None
    except UnicodeError:
        raise UserError(f"A file's name in {folder} is not UTF-8. Rename it, or list it in .gitignore.") from None
    return Code(packed.namelist(), archive.getvalue(), sorted(left_out))


def reference_in(code: Code, folder: Path, reference: str) -> str:
    """`path/to/file.py:Name` or a script, as the pods find it."""
    path, name = (find_script(reference).path, "") if is_script(reference) else from_file.split_reference(reference)
    if not path.is_relative_to(folder.resolve()):
        raise UserError(f"{path} is not inside --code {folder}. Give a folder that holds it.")
    relative = path.relative_to(folder.resolve()).as_posix()
    if relative not in code.names:
        raise UserError(f"{relative} would not be uploaded, as a .gitignore lists it or its folder. Take it off there.")
    return f"./{relative}:{name}" if name else f"./{relative}"


def upload_code(code: Code, run: str) -> str:
    store = open_store(run)
    store.write(code.key, code.archive)
    return f"{store.url}/{code.key}"


def use_code(url: str) -> Path:
    """Unpack uploaded code, and make it the place where relative references start, here and in our children."""
    archive = fetch(url)
    content = archive.read_bytes()
    if _name_of(content) != archive.name:
        raise UserError(f"{url} is not the code that was submitted. Submit the job again.")
    folder = cache_folder("code") / archive.stem
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with zipfile.ZipFile(io.BytesIO(content)) as packed:
                packed.extractall(staged := folder.with_suffix(".partial"))
            staged.rename(folder)
    os.environ[from_file.CODE_VARIABLE] = str(folder)
    return folder


def _name_of(archive: bytes) -> str:
    return f"{hashlib.sha256(archive).hexdigest()[:32]}.zip"


def _within_limits(root: Path, paths: Iterator[Path]) -> list[str]:
    sizes, total = {}, 0
    for path in paths:
        sizes[path.relative_to(root).as_posix()] = size = path.stat().st_size
        if (total := total + size) > MAX_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise UserError(f"{root} holds over {MAX_BYTES // 2**20} MiB, with files such as {largest}.\n{_LEAVE_OUT}")
        if len(sizes) > MAX_FILES:
            raise UserError(f"{root} holds over {MAX_FILES:,} files, many in {path.parent}.\n{_LEAVE_OUT}")
    return list(sizes)


def _walk(root: Path, folder: Path, rules: _Rules, left_out: list[str]) -> Iterator[Path]:
    if len(folder.relative_to(root).parts) > MAX_DEPTH:
        raise UserError(f"Folders in {root} are nested over {MAX_DEPTH} deep.\n{_LEAVE_OUT}")
    rules = rules + _read_rules(folder, ".gitignore")
    for path in sorted(folder.iterdir()):
        if _is_ignored(path, rules):
            continue
        if _is_named_as_credentials(path):
            left_out.append(path.relative_to(root).as_posix())
            continue
        if path.is_symlink():
            # An editor's lock is a link to nothing.
            if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on some broken links)
                continue
            if path.is_dir() or not path.resolve().is_relative_to(root):
                raise UserError(f"{path} links to a folder or out of --code. Copy its target in, or git-ignore it.")
            target = path.resolve().relative_to(root)
            if any(_is_named_as_credentials(root / part) for part in (target, *target.parents[:-1])):
                left_out.append(path.relative_to(root).as_posix())
                continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_environment_or_run(path):
            yield from _walk(root, path, rules, left_out)


def _is_named_as_credentials(path: Path) -> bool:
    if path.is_dir():
        return bool(_CREDENTIAL_FOLDER.fullmatch(path.name))
    is_among_secrets = path.parent.name in ("secrets", "credentials") and path.suffix not in _SOURCES
    return is_among_secrets or bool(_CREDENTIAL_FILE.fullmatch(path.name.lower()))


def _holds_credentials(path: Path, content: bytes) -> bool:
    """Source with a secret is refused instead, as the pods could not run without it."""
    # Secrets are ASCII, so without the NUL bytes they show in a file of any usual encoding, UTF-16 included.
    text = content.replace(b"\0", b"").decode("latin-1")
    line = line_of_secret(text)
    if path.suffix not in _SOURCES:
        return line is not None or has_private_key(text)
    if line is not None:
        raise UserError(
            f"Line {line} of {path} holds a secret, which --code would store for all who can read the run.\n"
            "Read it from an environment variable instead, and pass --secret; or list the file in .gitignore."
        )
    return False


def _is_environment_or_run(folder: Path) -> bool:
    marks = (["pyvenv.cfg"], ["conda-meta"], ["run.json", "attempts"])
    return any(all((folder / name).exists() for name in names) for names in marks)


def _is_ignored(path: Path, rules: _Rules) -> bool:
    ending = "/" if path.is_dir() else ""
    if _NEVER.match_file(path.name + ending):
        return True
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + ending).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _rules_above(root: Path) -> _Rules:
    """The ignore rules of the enclosing repository that apply from above this folder."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules = _read_rules(top, ".git/info/exclude")
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules += _read_rules(folder, ".gitignore")
    return rules


def _read_rules(folder: Path, name: str) -> _Rules:
    if not (file := folder / name).is_file():
        return []
    text = decode_text(file.read_bytes(), str(file))
    try:
        return [(folder, GitIgnoreSpec.from_lines(text.splitlines()))]
    except ValueError as error:
        raise UserError(f"{file} has a line that cannot be understood ({error}). Correct it.") from None
