"""Resolving `--requirements` once, on the client, into the lock that every pod of the run installs."""

import hashlib
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from genk8s.submission.image_contents import ImagePackage, image_packages, image_python, is_known_image, modules_among
from genk8s.terminal.run_summary import note
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.pip_process import PipError, run_pip
from genk8s_trainers.family.requirements_lock import Lock, Package, latest_lock
from genk8s_trainers.secrets import holds_secret

_PIP = str(Path(__file__).with_name("pip_for_pods.py"))
_PYPI = "https://pypi.org/simple"
# Debian 12, the oldest base with Python 3.11, has glibc 2.36.
_PLATFORMS = [*(f"manylinux_2_{minor}" for minor in range(36, 4, -1)), "manylinux2014", "linux"]
_USE_SECRET = (
    "Take it out, set PIP_INDEX_URL with the password here, and pass --secret with a Secret that sets PIP_INDEX_URL."
)


def resolve_requirements(file: Path | None, run: str | None, image: str | None) -> Lock | None:
    """The lock for a job, or None if it needs none. Call it for every job, before `check_imports`. It writes nothing.

    `file` is `--requirements`. `run` is where the job's code is kept, which need not exist yet; its latest lock is
    returned unless `file` asks for something else. `image` is `base` or a family's name, and None for `--image`.
    Once all checks have passed, `upload_lock` stores the result.
    """
    stored = latest_lock(run) if run else None
    if file is None:
        if stored:
            note(f"Pods install the run's packages: {_summary(stored)}.")
        return stored
    if not (file := file.expanduser()).is_file():
        raise UserError(f"--requirements {file} is not a file. Give a file as `pip install -r` takes it.")
    python = image_python()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        asked = _read(file, folder)
        source = _digest_of(asked)
        if stored and (stored.source, stored.python) == (source, python):
            note(f"Pods install the run's packages: {_summary(stored)}.")
            return stored
        if stored:
            change = f"{file} has changed" if stored.source != source else "The image's Python has changed"
            note(f"{change} since the run's packages were resolved, so they are resolved anew.")
        if not is_known_image(image):
            note("The image's packages are unknown, so this resolves beside those of genk8s's base image.")
        packages = _resolve(file, folder, asked, image_packages(image), python)
    lock = Lock(source, python, packages, _index_for_pods(asked))
    note(f"Pods install {_summary(lock)}.")
    return lock


def _read(file: Path, folder: Path) -> dict[str, Any]:
    """What the file says, as pip reads it. What pods cannot install is refused before pip fetches or builds it."""
    try:
        run_pip([_PIP, str(folder)], [f"--requirement={file.absolute()}"])
    except PipError as error:
        fix = "Upload your own code with --code, and take it out" if "not installable" in str(error) else "Correct it"
        raise UserError(f"pip cannot read {file}: {error}. {fix}.") from None
    asked: dict[str, Any] = json.loads((folder / "asked.json").read_text())
    for line in asked["lines"]:
        _check_source(line["text"] if line["is_editable"] else line["url"], line["place"][3:], line["is_editable"])
    for option, values in asked["index_in_file"].items():
        for url in values if option not in ("trusted-host", "no-index") else ():
            if _has_credentials(url):
                raise UserError(f"--{option} in {file} holds a password, which would be stored.\n{_USE_SECRET}")
            if not _is_web(url):
                raise UserError(f"Pods cannot reach --{option} {url} in {file}. Serve it over HTTP, and give its URL.")
    return asked


def _check_source(url: str, place: str, is_editable: bool = False) -> None:
    if re.match(r"(git|hg|svn|bzr)[+:]", url):
        raise UserError(
            f"{place} needs a repository, and the image has no git. Give a release, or the archive of a commit: "
            "NAME @ https://github.com/OWNER/REPO/archive/COMMIT.zip"
        )
    if is_editable or (url and not _is_web(url)):
        raise UserError(f"{place} needs a path that pods do not have. Take it out, and upload the code with --code.")
    if _has_credentials(url):
        raise UserError(
            f"{place} holds a password, which would be stored. Get the package from an index.\n{_USE_SECRET}"
        )


def _resolve(
    file: Path, folder: Path, asked: dict[str, Any], present: Mapping[str, ImagePackage], python: str
) -> list[Package]:
    if not asked["lines"]:
        return []
    _describe_pod(folder, present, python)
    arguments = [f"--requirement={file.absolute()}", f"--constraint={folder}/pins.txt", f"--python-version={python}"]
    arguments += [f"--platform={platform}_x86_64" for platform in _PLATFORMS]
    try:
        run_pip([_PIP, str(folder)], [*arguments, "--prefer-binary", "--dry-run", f"--report={folder}/report.json"])
    except PipError as error:
        raise UserError(_explain(error, file, present, python)) from None
    report, files = (json.loads((folder / name).read_bytes()) for name in ("report.json", "files.json"))
    packages = []
    for item, names in zip(report["install"], files, strict=True):
        name, download = canonicalize_name(item["metadata"]["name"]), item["download_info"]
        if name in present:
            if not item["is_direct"]:
                continue
            raise UserError(f"{file} would replace the image's {name}. List it with no URL, or build an image.")
        url = ""
        if item["is_direct"]:
            _check_source(f"git+{download['url']}" if "vcs_info" in download else download["url"], name)
            url = f"{download['url']}#sha256={download['archive_info']['hashes']['sha256']}"
            url += f"&subdirectory={download['subdirectory']}" if "subdirectory" in download else ""
        elif not _is_web(download["url"]):
            note(f"{name} was found in a folder that pip's configuration names. Pods will ask their index for it.")
        hashes = {
            digest for line in asked["lines"] if canonicalize_name(line["name"]) == name for digest in line["hashes"]
        }
        modules = None if names is None else modules_among(names)
        packages.append(Package(name, item["metadata"]["version"], url, sorted(hashes), modules))
    return sorted(packages, key=lambda package: package.name)


def _describe_pod(folder: Path, present: Mapping[str, ImagePackage], python: str) -> None:
    """Show pip the image's packages as installed, so that it fetches none, and pin them, so that it replaces none."""
    for name, package in present.items():
        extras = sorted({extra for text in package.optional for extra in re.findall(r"extra == .([\w.-]+)", text)})
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {package.version}"]
        fields += [f"Provides-Extra: {extra}" for extra in extras]
        fields += [f"Requires-Dist: {text}" for text in package.optional]
        (info := folder / "site" / f"{name.replace('-', '_')}-{package.version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("\n".join(fields) + "\n")
    (folder / "pins.txt").write_text("".join(f"{name}=={package.version}\n" for name, package in present.items()))
    markers = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    markers |= {"python_version": python, "python_full_version": f"{python}.0", "implementation_version": f"{python}.0"}
    (folder / "markers.json").write_text(json.dumps(markers))


def _explain(error: PipError, file: Path, present: Mapping[str, ImagePackage], python: str) -> str:
    if error.is_denied:
        return f"The index refuses pip: {error}.\nSet PIP_INDEX_URL with the password here, and in a --secret for pods."
    if conflict := re.search(r"The conflict is caused by:\n((?: +.*\n)+)", error.output):
        causes = list(dict.fromkeys(line.strip() for line in conflict[1].splitlines()))
        text = "; ".join(causes if len(causes) <= 4 else [*causes[:2], "...", *causes[-2:]])
        text = text.replace("The user requested (constraint)", "a constraint is").replace(
            "The user requested", "it lists"
        )
        for name, package in present.items():
            if (pin := f"a constraint is {name}=={package.version}") in text:
                return (
                    f"{file} conflicts with the image: {text.replace(pin, f'the image has {name} {package.version}')}."
                    f"\nAllow the image's {name}, for example by leaving versions out, or build an image."
                )
        return f"The packages in {file} conflict: {text}.\nLoosen or remove one of these versions."
    if str(error).startswith("No matching distribution"):
        versions = re.findall(r"\(from versions: (?!none)(.*)\)", error.output)
        newest = f" The newest are {', '.join(versions[-1].split(', ')[-3:])}." if versions else ""
        return (
            f"{error}, on Linux with Python {python}.{newest}\nCorrect its name or version in {file}, or add its index."
        )
    if re.search("subprocess-exited-with-error|BackendUnavailable", error.output):
        names = re.findall(r"^Collecting (\S+)", error.output, re.MULTILINE) or ["a package"]
        return f"{names[-1]} has no wheel, and its build fails: {error}.\nGive a wheel's URL, or build an image."
    return f"pip cannot resolve {file}: {error}.\nCorrect the file, or build an image."


def _digest_of(asked: dict[str, Any]) -> str:
    """Comments, the order of lines, and the machine that submits make no difference."""
    lines = sorted((line["text"].strip(), line["is_constraint"], line["hashes"]) for line in asked["lines"])
    return hashlib.sha256(json.dumps([lines, asked["index_in_file"]]).encode()).hexdigest()


def _index_for_pods(asked: dict[str, Any]) -> dict[str, list[str]]:
    """All that the file says, and those indexes of pip's configuration that another machine can reach."""
    index = {}
    for option, in_file in asked["index_in_file"].items():
        values = []
        for value in asked["index"][option]:
            if value in in_file or option == "trusted-host":
                values.append(value)
            elif _is_web(value) and value != _PYPI and not re.fullmatch(r"localhost|127\..*|::1", _host_of(value)):
                # Without its password the index refuses a pod, where PyPI might serve a stranger's package.
                bare = re.sub(r"//[^/]*@", "//", value).partition("?")[0]
                values += [] if holds_secret(bare) else [bare]
                if _has_credentials(value):
                    note(f"The password of {_host_of(value)} is not stored. Pods need PIP_INDEX_URL from --secret.")
        if values:
            index[option] = values
    return index


def _host_of(url: str) -> str:
    return urlsplit(url).hostname or ""


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _has_credentials(url: str) -> bool:
    return "@" in urlsplit(url).netloc or holds_secret(url)


def _summary(lock: Lock) -> str:
    listed = [f"{package.name} {package.version}" for package in lock.packages]
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return ", ".join(listed[:8]) + more or "nothing beside the image's"
