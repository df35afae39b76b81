"""The code with which a job began. Workers that start later import this, whatever has been edited since."""

import ast
import contextlib
import dataclasses
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, ModuleType

_DIGEST_LENGTH = 12


@dataclasses.dataclass(frozen=True)
class ModuleSource:
    path: str
    content: bytes
    label: str
    """The file or package under which a change is reported."""


@dataclasses.dataclass(frozen=True)
class PinnedCode(importlib.abc.MetaPathFinder):
    sources: dict[str, ModuleSource]
    """By module name."""

    @classmethod
    def of(cls, task_module: str, file_module: str | None) -> "PinnedCode":
        """genk8s itself and the family: its whole package, or its file with all that this imports of the user's."""
        packages = {__name__.partition(".")[0], *([] if file_module else [task_module.partition(".")[0]])}
        sources = {name: source for package in packages for name, source in _package_sources(package)}
        if file_module:
            path = Path(sys.modules[file_module].__file__ or "")
            sources[file_module] = ModuleSource(str(path), path.read_bytes(), path.name)
            pending = [task_module, *_imports_of(file_module, sources[file_module])]
            while pending:
                if (name := pending.pop()) not in sources and (source := _users_source(name)):
                    sources[name] = source
                    pending += _imports_of(name, source)
        return cls(sources)

    @property
    def digests(self) -> dict[str, str]:
        """By label. They do not depend on where the files lie."""
        contents: dict[str, list[bytes]] = {}
        for _, source in sorted(self.sources.items()):
            contents.setdefault(source.label, []).append(hashlib.sha256(source.content).digest())
        return {label: _digest(b"".join(contents[label])) for label in sorted(contents)}

    @property
    def digest(self) -> str:
        return _digest(repr(self.digests).encode())

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        return importlib.util.spec_from_file_location(name, source.path, loader=_Loader(name, source))


def pinned_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    return next((finder.find_spec(name) for finder in sys.meta_path if isinstance(finder, PinnedCode)), None)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, source: ModuleSource) -> None:
        super().__init__(name, source.path)
        self._content = source.content

    def get_code(self, fullname: str) -> CodeType | None:
        # A file that is still the same has its bytecode cached.
        with contextlib.suppress(OSError):
            if Path(self.path).read_bytes() == self._content:
                return super().get_code(fullname)
        return self.source_to_code(self._content, self.path)


def _package_sources(package: str) -> Iterator[tuple[str, ModuleSource]]:
    spec = importlib.util.find_spec(package)
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        for path in folder.rglob("*.py"):
            parts = path.relative_to(folder).with_suffix("").parts
            if all(part.isidentifier() for part in parts):
                name = ".".join([package, *parts]).removesuffix(".__init__")
                yield name, ModuleSource(str(path), path.read_bytes(), package)
    if spec and spec.origin and not spec.submodule_search_locations:
        yield package, ModuleSource(spec.origin, Path(spec.origin).read_bytes(), package)


def _imports_of(module: str, source: ModuleSource) -> Iterator[str]:
    """Every module that the source may import, also inside a function, with the packages above it."""
    package = module if Path(source.path).stem == "__init__" else module.rpartition(".")[0]
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source.content)):
            yield from imported_by(node, package)


def imported_by(node: ast.AST, package: str) -> Iterator[str]:
    """The modules that one statement or call in `package` may import, with the packages above them."""
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
        names = [str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant)]
    for name in names:
        parts = name.split(".")
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _users_source(name: str) -> ModuleSource | None:
    """The module's file, found without running anything. None if it is no Python file, or belongs to a library."""
    top, *below = name.split(".")
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
    except ValueError:
        return None
    for part in below:
        folders = list((spec and spec.submodule_search_locations) or ())
        spec = next(filter(None, (_find_in(folder, part) for folder in folders)), None)
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        return None
    path = Path(spec.origin)
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    if any(path.is_relative_to(folder) for folder in libraries):
        return None
    label = name.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")
    return ModuleSource(str(path), path.read_bytes(), label)


def _find_in(folder: str, name: str) -> importlib.machinery.ModuleSpec | None:
    finder = pkgutil.get_importer(folder)
    return finder.find_spec(name) if finder else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]
