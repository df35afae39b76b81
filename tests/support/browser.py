"""Chromium, driven through chromedriver's WebDriver protocol."""

import base64
import contextlib
import json
import os
import urllib.request

from tests.support.programs import free_port, running, wait_for

_FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_FLAGS += ["--disable-component-update", "--disable-sync", "--window-size=1400,1100"]


class Browser:
    def __init__(self, url):
        self._url = url

    def call(self, path, body=None, method=None):
        content = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(
            urllib.request.Request(self._url + path, content, method=method), timeout=120
        ) as answer:
            return json.load(answer)["value"]

    def open(self, page):
        self.call("/url", {"url": page.as_uri()})

    def each(self, selector, expression="node.textContent.trim()"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.call("/execute/sync", {"script": script, "args": [selector]})

    def point(self, selector, x=0, y=0, click=False):
        """Move the mouse to an offset from the middle of the first such element."""
        node = self.call("/element", {"using": "css selector", "value": selector})
        self.call("/execute/sync", {"script": "arguments[0].scrollIntoView({block: 'center'})", "args": [node]})
        actions = [{"type": "pointerMove", "origin": node, "x": x, "y": y}]
        actions += [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp") if click]
        self.call("/actions", {"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]})

    def errors(self):
        return [entry["message"] for entry in self.call("/se/log", {"type": "browser"})]

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("/screenshot")))


@contextlib.contextmanager
def start_browser(folder):
    port = free_port()
    driver = Browser(f"http://127.0.0.1:{port}")

    def is_ready():
        with contextlib.suppress(OSError):
            return driver.call("/status")["ready"]

    # Chromium refuses to start its sandbox as root.
    flags = [*_FLAGS, f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    with running(["chromedriver", f"--port={port}"], folder / "chromedriver.log"):
        wait_for(is_ready, "chromedriver")
        session = driver.call("/session", {"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}})
        browser = Browser(f"http://127.0.0.1:{port}/session/{session['sessionId']}")
        try:
            yield browser
        finally:
            browser.call("", method="DELETE")
