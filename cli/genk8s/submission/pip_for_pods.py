"""A program that runs this machine's pip as if it were in a pod: `python pip_for_pods.py FOLDER install ARGUMENTS`.

pip has flags for another platform's wheels, but it takes environment markers and installed packages from the machine
that it runs on, and it has no command that only reads a file. This is the one place that uses its internals.

FOLDER holds `markers.json`, and the image's packages as metadata in `site/`. The program writes `asked.json`, with what
the requirements file says. Given `--report`, it then resolves, and writes each wheel's list of files to `files.json`.
"""

import copy
import io
import json
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pip._internal.cli import cmdoptions
from pip._internal.commands import create_command
from pip._internal.exceptions import PipError
from pip._internal.network.lazy_wheel import HTTPRangeRequestUnsupported, LazyZipOverHTTP
from pip._internal.req.constructors import install_req_from_parsed_requirement
from pip._internal.req.req_file import parse_requirements
from pip._vendor.packaging import markers


def main(folder: Path, arguments: list[str]) -> int:
    command: Any = create_command("install")
    options, _ = command.parse_args(arguments)
    unconfigured = copy.copy(options)
    vars(unconfigured).update(index_url="", extra_index_urls=[], find_links=[], trusted_hosts=[], no_index=False)
    try:
        lines, index, session = _read(command, options)
        _, index_in_file, _ = _read(command, unconfigured)
    except (PipError, UnicodeError, RecursionError) as error:
        print(f"ERROR: {' '.join(str(error).split())}")
        return 1
    asked = {"lines": lines, "index": index, "index_in_file": index_in_file}
    (folder / "asked.json").write_text(json.dumps(asked))
    if not options.json_report_file:
        return 0
    _pretend_to_be_a_pod(folder)
    if status := create_command("install").main(arguments):
        return status
    urls = [item["download_info"]["url"] for item in json.loads(Path(options.json_report_file).read_bytes())["install"]]
    with ThreadPoolExecutor(8) as pool:
        (folder / "files.json").write_text(json.dumps(list(pool.map(lambda url: _files_in(url, session), urls))))
    return 0


def _read(command: Any, options: Any) -> tuple[list[dict[str, Any]], dict[str, list[str]], Any]:
    session = command._build_session(options)
    finder = command._build_package_finder(options, session)
    lines = [_describe(line) for line in parse_requirements(options.requirements[0], session, finder, options)]
    return lines, _index_of(finder, session), session


def _pretend_to_be_a_pod(folder: Path) -> None:
    environment = {**markers.default_environment(), **json.loads((folder / "markers.json").read_text())}
    vars(markers)["default_environment"] = environment.copy
    # This check forbids source packages for another platform. Only their metadata is built here.
    vars(cmdoptions)["check_dist_restriction"] = lambda *_, **__: None
    sys.path[:] = [str(folder / "site"), *(entry for entry in sys.path if not any(Path(entry).glob("*-info")))]


def _describe(line: Any) -> dict[str, Any]:
    described = {"text": line.requirement, "place": line.comes_from, "is_editable": line.is_editable}
    if line.is_editable:
        return described
    requirement = install_req_from_parsed_requirement(line)
    return described | {
        "name": requirement.name or "",
        "url": requirement.link.url if requirement.link else "",
        "is_constraint": line.constraint,
        "hashes": [f"{kind}:{digest}" for kind, digests in requirement.hash_options.items() for digest in digests],
    }


def _index_of(finder: Any, session: Any) -> dict[str, list[str]]:
    return {
        "index-url": [url for url in finder.index_urls[:1] if url],
        "extra-index-url": finder.index_urls[1:],
        "find-links": list(finder.find_links),
        "trusted-host": [f"{host}:{port}" if port else host for host, port in session.pip_trusted_origins],
        "no-index": ["1"] if finder.search_scope.no_index else [],
    }


def _files_in(url: str, session: Any) -> list[str] | None:
    if not url.endswith(".whl"):
        return None
    try:
        # This fetches only the end of the wheel, where its list of files is.
        wheel: Any = LazyZipOverHTTP(url, session)
    except HTTPRangeRequestUnsupported:
        wheel = io.BytesIO(session.get(url).content)
    with wheel:
        return zipfile.ZipFile(wheel).namelist()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[3:]))
