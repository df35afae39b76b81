"""From the flags that every kind of job shares to its `Work`."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from genk8s.describe import printable
from genk8s.submission import syntax
from genk8s.submission.work import Work, new_name
from genk8s_trainers import family_files
from genk8s_trainers.code import pack_code, reference_in
from genk8s_trainers.config.merge import refuse_secret
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family


@dataclasses.dataclass(frozen=True)
class Flags:
    preset: str | None
    config: str | None
    nodes: str
    gpus: int
    procs: int | None
    name: str | None
    image: str | None
    out: str | None
    cpu: str | None
    memory: str | None
    env: list[str] | None
    volumes: list[str] | None
    grace: int
    code: str | None

    @property
    def config_file(self) -> Path | None:
        return Path(self.config) if self.config else None

    def work(self, family: str, overrides: Sequence[str], task: str = "train") -> Work:
        """`family` is a name, or `path/to/file.py:Name`."""
        for key, _, value in (override.partition("=") for override in overrides):
            refuse_secret(key, value)
        min_nodes, max_nodes = syntax.node_range(self.nodes)
        folder, key, file = self._code_of(family)
        family = find_family(family).name if file else family
        return Work(
            task=task,
            family=family,
            family_file=file,
            code_folder=folder,
            code_key=key,
            preset=self.preset or "",
            overrides=list(overrides),
            out=syntax.location(self.out or ""),
            name=new_name(family if task == "train" else f"{task}-{family}") if self.name is None else self.name,
            image=syntax.image(self.image or ""),
            min_nodes=min_nodes,
            max_nodes=max_nodes,
            gpus=syntax.at_least(0, self.gpus, "--gpus"),
            procs=max(self.gpus, 1) if self.procs is None else syntax.at_least(1, self.procs, "--procs"),
            cpu=syntax.cores(self.cpu or ""),
            memory=syntax.memory(self.memory or ""),
            env=syntax.environment(self.env or ()),
            volumes=[syntax.volume(volume) for volume in self.volumes or ()],
            grace=syntax.at_least(1, self.grace, "--grace"),
        )

    def _code_of(self, family: str) -> tuple[str, str, str]:
        if not family_files.is_reference(family):
            if self.code:
                raise UserError(f"--code is for a family in a file, and {family} is not. Give it as file.py:Name.")
            return "", "", ""
        if not self.code:
            raise UserError(f"The pods do not have {family}. Add --code with its folder, to upload that.")
        folder = Path(self.code).expanduser()
        code = pack_code(folder)
        if code.left_out:
            note = f"--code leaves out keys and credentials: {', '.join(code.left_out)}. Pods get those from --secret."
            print(printable(f"genk8s: {note}"), file=sys.stderr)
        return str(folder.resolve()), code.key, reference_in(code, folder, family)
