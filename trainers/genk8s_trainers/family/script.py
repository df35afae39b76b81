"""A script that knows nothing of genk8s, in the place of a family. Its run is named after its file."""

import ast
import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from genk8s_trainers.config import Config, setting
from genk8s_trainers.config.merge import refuse_secret
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import LOCAL_PRESET, Family
from genk8s_trainers.family.from_file import CODE_VARIABLE
from genk8s_trainers.family.pinning import ModuleSource, PinnedCode
from genk8s_trainers.runs.settings import SCRIPT_KEYS
from genk8s_trainers.secrets import holds_secret
from genk8s_trainers.utils.formatting import quoted

OUTPUT_VARIABLE = "GENK8S_OUTPUT"
_OUTPUT_REFERENCE = re.compile(rf"\${OUTPUT_VARIABLE}\b|\$\{{{OUTPUT_VARIABLE}\}}")


@dataclasses.dataclass
class OutputConfig:
    settle_seconds: float = setting(3.0, "A pause in writing this long ends a save.", minimum=0.1, maximum=3600)


@dataclasses.dataclass
class ScriptConfig(Config):
    output: OutputConfig = dataclasses.field(default_factory=OutputConfig)
    args: list[str] = setting([], "The script's own arguments.")

    def check_world_size(self, ranks: int) -> None:
        """A script divides its own batch."""


@dataclasses.dataclass(frozen=True)
class Script(Family):
    @property
    def path(self) -> Path:
        return Path(self.reference)

    def pin_code(self) -> PinnedCode:
        """Python reads the script from its file at each start, so this only tells nodes with other code apart."""
        own = PinnedCode.of(__name__, None).sources
        return PinnedCode(own | {f"<{self.name}>": ModuleSource(self.reference, self.path.read_bytes(), self.name)})

    def configure(self, overrides: Sequence[str], args: Sequence[str]) -> ScriptConfig:
        for override in overrides:
            if override.partition("=")[0] not in SCRIPT_KEYS:
                raise UserError(
                    f"{quoted(override)} is not a setting of a script, which has only {', '.join(SCRIPT_KEYS)}.\n"
                    f"Put the script's own arguments after `--`, as in: {shlex.quote(self.name)} -- ARGS"
                )
        _refuse_secrets(args)
        config = self.resolve(LOCAL_PRESET, None, overrides)
        assert isinstance(config, ScriptConfig)
        config.args = list(args)
        return config


def find_script(file: str) -> Script:
    """Check that the file can be a script, without executing it."""
    # A link is not followed, so that the run has the name that the user typed.
    path = Path(os.environ.get(CODE_VARIABLE, "")) / Path(file).expanduser()
    path = path.parent.resolve() / path.name
    if not path.is_file():
        raise UserError(f"There is no script {file}. Check the path; a job also needs --code with its folder.")
    try:
        tree = ast.parse(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is not valid Python: {error}. Correct it.") from None
    if name := _task_in(tree):
        raise UserError(
            f"{file} defines the Task {name}, so you probably meant {file}:{name}.\n"
            'Without :Name a file runs as a script; if it is one, give it an `if __name__ == "__main__":` block.'
        )
    return Script(path.name, "A script", ScriptConfig, "", None, LOCAL_PRESET, {LOCAL_PRESET: {}}, str(path))


def refuse_family_options(preset: str | None, config_file: object) -> None:
    if preset or config_file:
        flag = "--preset" if preset else "--config"
        raise UserError(f"{flag} is for a family. If it is the script's own flag, put it after `--`.")


def with_output_folder(args: Sequence[str], folder: Path) -> list[str]:
    return [_OUTPUT_REFERENCE.sub(lambda _: str(folder), argument) for argument in args]


def _task_in(tree: ast.Module) -> str | None:
    """The last Task subclass of a file that would do nothing as a script."""
    if any(isinstance(node, ast.If) and "__main__" in ast.unparse(node.test) for node in tree.body):
        return None
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    ours = [alias for node in imports if "genk8s" in ast.unparse(node) for alias in node.names]
    bases, found = {alias.asname or alias.name for alias in ours if alias.name.endswith("Task")} | {"Task"}, None
    for node in tree.body if ours else ():
        if isinstance(node, ast.ClassDef):
            named = (ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in node.bases)
            if bases.intersection(named):
                bases.add(found := node.name)
    return found


def _refuse_secrets(args: Sequence[str]) -> None:
    for before, argument in itertools.pairwise(["", *args]):
        key, equals, value = argument.partition("=")
        if equals and re.fullmatch(r"[-+\w.]{1,80}", key) and not holds_secret(key):
            refuse_secret(key.lstrip("-+"), value)
        is_value = re.fullmatch(r"--?[a-zA-Z][-\w.]{0,80}", before) and not argument.startswith("-")
        refuse_secret(before.lstrip("-") if is_value else "An argument", argument)
        refuse_secret("An argument", f"{before} {argument}")
