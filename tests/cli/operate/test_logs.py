import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genk8s.cluster.client import Cluster
from genk8s.operate.logs import follow_lines, merge_by_clock
from genk8s_trainers.config import Config
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.claiming import begin_attempt
from tests.cli.operate.manifests import exited, job, pod
from tests.support.programs import assert_refused, genk8s

# Two are the same in every byte.
LINES = [
    (0.1, "first"),
    (1.1, "[rank 0] a"),
    (1.2, "[rank 1] b"),
    (1.2, "[rank 1] b"),
    (1.3, "[rank 0] é"),
    (2, "last"),
]


class BrokenApi(BaseHTTPRequestHandler):
    """Stands in for an API server behind a bad network: it cuts a log in mid-line, and then is away for a moment."""

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        if url.path.endswith("/log"):
            since = parse_qs(url.query).get("sinceTime", [""])[0].rstrip("Z")
            lines = [f"2026-01-01T00:00:{second:012.9f}Z {text}\n" for second, text in LINES]
            content = "".join(line for line in lines if line >= since).encode()
            server.reads += 1
            server.is_away = server.reads == 1
            self.answer(200, content, content.index("é".encode()) + 1 if server.reads == 1 else None)
        elif server.is_away:
            server.is_away = False
            self.answer(503, b"{}")
        else:
            has_ended = server.reads >= 2
            items = {"jobs": [job(1, "1:1", ["Complete"] * has_ended)], "pods": [exited(0, 0) if has_ended else pod()]}
            found = items.get(url.path.rpartition("/")[2], [])
            self.answer(200, json.dumps({"items": [item.manifest for item in found]}).encode())

    def answer(self, status, content, cut=None):
        self.send_response_only(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(content[:cut]), content[:cut]) + b"0\r\n\r\n" * (cut is None))


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), BrokenApi) as server, contextlib.ExitStack() as stack:
        server.reads, server.is_away = 0, False
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(server.shutdown)
        clusters = [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}]
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": clusters,
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        yield Cluster()


def test_a_followed_log_goes_on_after_a_break_with_each_line_once(cluster, capsys):
    followed = list(follow_lines(cluster, job(), None))
    assert followed == ["[node 0] first", "[rank 0] a", "[rank 1] b", "[rank 1] b", "[rank 0] é", "[node 0] last"]
    assert "(503)" in capsys.readouterr().err


@given(st.integers(85_000, 86_399), st.lists(st.tuples(st.integers(0, 3), st.integers(1, 200)), max_size=15))
def test_ranks_are_merged_in_the_order_of_time_over_midnight(now, lines):
    logs, expected = {rank: [] for rank in range(4)}, []
    for rank, pause in lines:
        now += pause
        written = [f"{now // 3600 % 24:02d}:{now // 60 % 60:02d}:{now % 60:02d} error", "  its traceback"]
        logs[rank] += written
        expected += [f"[rank {rank}] {line}" for line in written]
    assert list(merge_by_clock(logs)) == expected


def test_a_runs_location_gives_its_stored_log(location):
    for number, size in enumerate([2, 1]):
        attempt = begin_attempt(Run(location), "randar", Config(), "job", size, 0.0)
        for rank in range(size):
            journal = attempt.log_journal(rank)
            journal.append(f"10:0{number}:0{1 - rank} \x1b[31mhello")
            journal.flush()

    lines = ["[rank 1] 10:00:00 ?[31mhello", "[rank 0] 10:00:01 ?[31mhello", "[rank 0] 10:01:01 ?[31mhello"]
    assert genk8s("logs", location).stdout.splitlines() == lines
    assert genk8s("logs", location, "--rank", "0", "--tail", "1").stdout.splitlines() == lines[2:]
    assert_refused(genk8s("logs", location, "--rank", "2", check=False), "no log of rank 2")
    assert_refused(genk8s("logs", f"{location}-not", check=False), "There is no run")
    assert_refused(genk8s("logs", location, "--follow", check=False), "--follow")
