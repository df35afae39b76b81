"""A package index that serves tiny packages which a test builds."""

import base64
import hashlib
import io
import os
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A source package brings its own build backend, so that building it needs nothing from an index.
_PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
_BACKEND = """
import shutil

def build_wheel(folder, config_settings=None, metadata_directory=None):
    shutil.copy({wheel!r}, folder)
    return {wheel!r}
"""


class PackageIndex:
    """Serves within a `with` block. For pods, give a `host` that they can reach, and `--trusted-host` with it."""

    def __init__(self, host="127.0.0.1"):
        self.files = {}
        self.requests = []
        self.failures = 0
        """How many of the next requests are answered with `failure_status`."""
        self.failure_status = 502
        self.login = None
        """USER:PASSWORD, if the index is to ask for them."""
        self._server = ThreadingHTTPServer((host, 0), _Handler)
        self._server.index = self
        self.host = host
        self.root = f"http://{host}:{self._server.server_port}"
        self.url = f"{self.root}/simple"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, name, version="1.0", *, requires=(), extras=(), files=None, scripts=None, tag="py3-none-any"):
        """Publish a wheel and return its URL. By default it holds one module, named as it is, with `VERSION`."""
        return self._publish(*_wheel(name, version, requires, extras, files, scripts, tag))

    def add_source(self, name, version="1.0", *, requires=(), backend=_BACKEND):
        wheel, content = _wheel(name, version, requires, (), None, None, "py3-none-any")
        members = {"pyproject.toml": _PYPROJECT.encode(), "backend.py": backend.format(wheel=wheel).encode()}
        stem, packed = f"{name.replace('-', '_')}-{version}", io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for path, data in (members | {wheel: content}).items():
                info = tarfile.TarInfo(f"{stem}/{path}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
        return self._publish(f"{stem}.tar.gz", packed.getvalue())

    def configure(self, patch):
        """Make this the only index that pip knows, through a `pytest.MonkeyPatch`."""
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            patch.delenv(name)
        settings = {"CONFIG_FILE": os.devnull, "INDEX_URL": self.url, "NO_CACHE_DIR": "1", "RETRIES": "0"}
        for name, value in settings.items():
            patch.setenv(f"PIP_{name}", value)
        patch.setenv("NETRC", os.devnull)

    def answer(self, path, authorization):
        self.requests.append(path)
        if self.failures:
            self.failures -= 1
            return self.failure_status, b""
        if self.login and authorization != f"Basic {base64.b64encode(self.login.encode()).decode()}":
            return 401, b""
        kind, _, name = path.strip("/").partition("/")
        if kind == "files" and name in self.files:
            return 200, self.files[name]
        # /links/ lists every file, for --find-links.
        listed = [file for file in self.files if kind == "links" or file.startswith(f"{name.replace('-', '_')}-")]
        links = [f'<a href="/files/{file}#sha256={self.digest(file)}">{file}</a>' for file in listed]
        return 200 if links else 404, f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>".encode()

    def digest(self, file):
        return hashlib.sha256(self.files[file.rpartition("/")[2]]).hexdigest()

    def _publish(self, file, content):
        self.files[file] = content
        return f"{self.root}/files/{file}"


def _wheel(name, version, requires, extras, files, scripts, tag):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [*(f"Provides-Extra: {extra}" for extra in extras), *(f"Requires-Dist: {text}" for text in requires)]
    members = dict(files or {f"{module}.py": f"VERSION = {version!r}\n"})
    members[f"{info}/METADATA"] = "\n".join(fields) + "\n"
    members[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    if scripts:
        members[f"{info}/entry_points.txt"] = "[console_scripts]\n" + "".join(
            f"{k} = {v}\n" for k, v in scripts.items()
        )
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/RECORD"])
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, text in members.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{module}-{version}-{tag}.whl", packed.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.index.answer(self.path, self.headers["Authorization"])
        self.send_response(status)
        self.send_header("Content-Type", "application/octet-stream" if self.path.startswith("/files") else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
