"""Stands in for the W&B service, which cannot run here: it accepts whatever the real client sends, and keeps it."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        answer = {"data": self._answer(request)} if self.path == "/graphql" else self._keep(request)
        content = json.dumps(answer).encode()
        self.send_response(401 if self.server.refuses else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _answer(self, request):
        if "createRunFiles" in request["query"]:
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": name, "uploadUrl": url} for name in request["variables"]["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "upsertBucket" in request["query"]:
            name = request["variables"].get("name")
            self.server.groups |= {request["variables"].get("groupName")} - {None}
            project = {"id": "1", "name": "genk8s", "entity": {"id": "1", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}, "inserted": True}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}, "model": None}

    def _keep(self, request):
        rows = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.server.rows += [json.loads(row) | {"run": self.path.split("/")[-2]} for row in rows]
        return {}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def start_wandb_service():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.rows, server.groups, server.refuses = [], set(), False
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
