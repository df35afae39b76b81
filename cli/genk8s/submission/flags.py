"""The flags that every kind of job shares, and their conversion to a `JobSpec`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from genk8s.submission import flag_parsing
from genk8s.submission.job_spec import JobSpec, new_name
from genk8s.terminal.run_summary import note
from genk8s_trainers.config.merge import refuse_secret
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family, from_file
from genk8s_trainers.family.code_bundle import pack_code, reference_in
from genk8s_trainers.family.script import find_script
from genk8s_trainers.runs.run import is_script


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
    requirements: str | None = None

    @property
    def config_file(self) -> Path | None:
        return Path(self.config) if self.config else None

    def to_spec(self, family: str, overrides: Sequence[str], task: str = "train") -> JobSpec:
        """`family` is a name, `path/to/file.py:Name`, or a script."""
        for key, _, value in (override.partition("=") for override in overrides):
            refuse_secret(key, value)
        min_nodes, max_nodes = flag_parsing.node_range(self.nodes)
        found = None
        if is_script(family):
            found = find_script(family) if task == "train" else find_family(family)
        folder, key, file = self._code_of(family)
        family = (found or find_family(family)).name if file else family
        return JobSpec(
            task=task,
            family=family,
            family_file=file,
            code_folder=folder,
            code_key=key,
            requirements_file=str(Path(self.requirements).expanduser()) if self.requirements else "",
            preset=self.preset or "",
            overrides=list(overrides),
            out=flag_parsing.location(self.out or ""),
            name=new_name(family if task == "train" else f"{task}-{family}") if self.name is None else self.name,
            image=flag_parsing.image(self.image or ""),
            min_nodes=min_nodes,
            max_nodes=max_nodes,
            gpus=flag_parsing.at_least(0, self.gpus, "--gpus"),
            procs=max(self.gpus, 1) if self.procs is None else flag_parsing.at_least(1, self.procs, "--procs"),
            cpu=flag_parsing.cores(self.cpu or ""),
            memory=flag_parsing.memory(self.memory or ""),
            env=flag_parsing.environment(self.env or ()),
            volumes=[flag_parsing.volume(volume) for volume in self.volumes or ()],
            grace=flag_parsing.at_least(1, self.grace, "--grace"),
        )

    def _code_of(self, family: str) -> tuple[str, str, str]:
        if not from_file.is_reference(family):
            if self.code:
                raise UserError(f"--code is for your own code, and {family} is not. Give file.py:Name, or a script.")
            return "", "", ""
        if not self.code:
            raise UserError(f"The pods do not have {family}. Add --code with its folder, to upload that.")
        folder = Path(self.code).expanduser()
        code = pack_code(folder)
        if code.left_out:
            note(f"--code leaves out keys and credentials: {', '.join(code.left_out)}. Pods get those from --secret.")
        return str(folder.resolve()), code.key, reference_in(code, folder, family)
