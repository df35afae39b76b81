"""A drill on this machine: a real rendezvous and real launchers, which it starts and replaces as an operator would."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from genk8s.drill.plan import GRACE_SECONDS, Plan
from genk8s.drill.site import Sighting, Site
from genk8s.submission.probe import probe
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import DRILL, MAIN_PRESET
from genk8s_trainers.store import is_remote, open_store
from genk8s_trainers.utils.cache_dir import CACHE_VARIABLE
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.pod import LEFT

_LOOPBACK = "127.0.0.1"
_PROCESSES_ALWAYS_ALLOWED = 8
_POLL_SECONDS = 0.1
_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


class _Process:
    """It has a session of its own, so Ctrl-C reaches only the drill, and one signal ends all that it has started."""

    def __init__(self, module: str, arguments: list[str], log: Path, environment: dict[str, str]) -> None:
        self._log, self._is_killed = log, False
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", f"genk8s_trainers.{module}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | environment,
                start_new_session=True,
            )

    @property
    def lines(self) -> list[str]:
        return self._log.read_text(errors="replace").splitlines()

    def failure(self, name: str) -> Genk8sError:
        last_words = " ".join(self.lines[-2:]).rpartition("genk8s: ")[2]
        return Genk8sError(f"{name} exited with code {self.popen.returncode}: {last_words}")

    def kill(self) -> None:
        if not self._is_killed:
            # macOS refuses to signal a group that holds only ended processes.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self._is_killed = True
        # A process that is stuck in a GPU's driver may never end.
        self.wait(f"Process {self.popen.pid} does not end, although it was killed. Check the GPUs' driver.")

    def wait(self, complaint: str) -> None:
        try:
            self.popen.wait(2 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            raise Genk8sError(complaint) from None


class LocalSite(Site):
    member = "node"

    def __init__(self, plan: Plan, out: str | None) -> None:
        if plan.ranks > (most := max(_PROCESSES_ALWAYS_ALLOWED, os.cpu_count() or 1)):
            raise UserError(f"{plan.ranks} processes are too many for this machine, which takes {most}. Lower --nodes.")
        if out and not is_remote(out) and not Path(open_store(out).url).is_dir():
            raise UserError(f"There is no folder {out}. Give --out one that exists, or an s3:// URL.")
        self.plan = plan
        self._scratch = Path(tempfile.gettempdir(), plan.name)
        self.store = open_store(f"{out.rstrip('/')}/{plan.name}-runs" if out else str(self._scratch / "runs"))
        self._folders: list[Path] = []
        self._processes: list[_Process] = []
        self._nodes: dict[int, _Process] = {}
        self._arguments: list[str] = []

    def check_access(self) -> str:
        self._make_folder(self._scratch)
        processes = counted(self.plan.procs, "process", "processes")
        return f"This machine, as {counted(self.plan.nodes, 'node')} of {processes}."

    def _check_store(self) -> None:
        if is_remote(self.store.url):
            probe(self.store)
        else:
            self._make_folder(Path(self.store.url))

    def start(self, name: str, least: int, overrides: list[str]) -> None:
        plan, self.job_id = self.plan, secrets.token_hex(8)
        job = ["--out", f"{self.store.url}/{name}", "--job-id", self.job_id]
        self._arguments = [DRILL, *overrides, *job, "--preset", MAIN_PRESET, "--address", _LOOPBACK]
        numbers = {"nodes": f"{least}:{plan.nodes}", "procs": plan.procs, "gpus": plan.gpus, "grace": GRACE_SECONDS}
        self._arguments += [f"--{flag}={value}" for flag, value in numbers.items()]
        if plan.nodes > 1:
            server = self._spawn("rendezvous", ["--host", _LOOPBACK, "--port", "0", *job], {})
            self._arguments += ["--rendezvous", f"{_LOOPBACK}:{self._port_of(server)}"]
        self.resize(plan.nodes)

    def look(self) -> Sighting:
        for index, node in list(self._nodes.items()):
            if node.popen.poll() not in (None, 0):
                raise node.failure(f"Node {index}")
        running = sum(node.popen.returncode is None for node in self._nodes.values())
        return Sighting(running == 0, None)

    def recent_log(self) -> list[str]:
        return [line for node in self._nodes.values() for line in node.lines]

    def delete_member(self) -> str:
        self._dismiss([0])
        self.resize(self.plan.nodes)
        return "0"

    def resize(self, nodes: int) -> None:
        self._dismiss([index for index in self._nodes if index >= nodes])
        gpus = self.plan.gpus
        visible = os.environ.get(_GPUS_VARIABLE, ",".join(map(str, range(self.plan.nodes * gpus)))).split(",")
        for index in (index for index in range(nodes) if index not in self._nodes):
            own = ",".join(visible[index * gpus : (index + 1) * gpus])
            self._nodes[index] = self._spawn("launcher", self._arguments, {_GPUS_VARIABLE: own})

    def suspend(self) -> None:
        self.resize(0)

    def resume(self) -> None:
        self.resize(self.plan.nodes)

    def remove_job(self) -> None:
        for process in self._processes:
            process.kill()
        self._processes, self._nodes = [], {}

    def remove_files(self) -> None:
        try:
            super().remove_files()
        finally:
            while self._folders:
                try:
                    shutil.rmtree(self._folders[-1])
                except FileNotFoundError:
                    pass
                except OSError as error:
                    raise Genk8sError(f"Cannot remove {error.filename}: {error.strerror}.") from None
                self._folders.pop()

    def remains(self) -> list[str]:
        running = [process.popen.pid for process in self._processes if process.popen.poll() is None]
        folders = [f"Remove the folder {folder}." for folder in self._folders]
        return list(dict.fromkeys([*(f"End process {pid}." for pid in running), *super().remains(), *folders]))

    def _make_folder(self, folder: Path) -> None:
        try:
            folder.mkdir(mode=0o700)
        except OSError as error:
            raise UserError(f"Cannot make {folder}: {error.strerror}. Check TMPDIR and --out.") from None
        self._folders.append(folder)

    def _spawn(self, module: str, arguments: list[str], environment: dict[str, str]) -> _Process:
        # What a killed process leaves in its temporary folder or its cache then goes with the scratch folder.
        environment = environment | dict.fromkeys(("TMPDIR", CACHE_VARIABLE), str(self._scratch))
        log = self._scratch / f"{self.job_id}-{len(self._processes)}.log"
        # Ctrl-C interrupts only the main thread, so it cannot come between the start of a process and its noting.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: self._processes.append(_Process(module, arguments, log, environment))).result()
        return self._processes[-1]

    def _port_of(self, server: _Process) -> str:
        deadline = time.monotonic() + self.plan.timeout
        while not (found := re.search(r"Listening on port (\d+)\.", "\n".join(server.lines))):
            if server.popen.poll() is not None:
                raise server.failure("The rendezvous")
            if time.monotonic() > deadline:
                raise Genk8sError("The rendezvous did not start in time. If this machine is busy, raise --timeout.")
            time.sleep(_POLL_SECONDS)
        return found[1]

    def _dismiss(self, indices: list[int]) -> None:
        """Like the kubelet, signal only a node's first process, and kill the rest once that has ended."""
        for index in indices:
            self._nodes[index].popen.terminate()
        for index in indices:
            node = self._nodes[index]
            node.wait(f"Node {index} did not leave when it was asked to. Its last line: {''.join(node.lines[-1:])}")
            node.kill()
            if node.popen.returncode != LEFT:
                raise node.failure(f"Node {index}")
            del self._nodes[index]
