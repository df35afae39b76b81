"""Finding, before a job is created, the imports of the user's code that would fail in a pod."""

import ast
import io
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from genk8s.submission.image_contents import MODULES_OF_BASE, image_packages, is_known_image
from genk8s.terminal.run_summary import note
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.code_bundle import Code
from genk8s_trainers.family.pinning import imported_by
from genk8s_trainers.family.requirements_lock import Lock

# The pods' Python may be older or newer than this one.
_STANDARD = sys.stdlib_module_names | {
    *("__main__", "aifc", "annotationlib", "asynchat", "asyncore", "audioop", "cgi", "cgitb", "chunk", "compression"),
    *("crypt", "distutils", "imghdr", "imp", "lib2to3", "mailcap", "nntplib", "pipes", "sndhdr", "sunau", "telnetlib"),
    *("uu", "xdrlib"),
}
_DISTRIBUTIONS = {"cv2": "opencv-python-headless", "skimage": "scikit-image", "sklearn": "scikit-learn"}
_HOOKS = {"build_model", "build_optimizer", "load_data"}
"""The methods of a `Task` that every training job calls."""
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def check_imports(code: Code, entry: str, image: str | None, lock: Lock | None) -> None:
    """Raise `UserError` if the code is sure to import what pods lack, and warn if it only may.

    Call it with the result of `resolve_requirements` and the same `image`, unless checks are to be skipped. `entry` is
    the script or the family's file within `code`, such as `./train.py` or `./family.py:Name`.
    """
    if not is_known_image(image):
        note("The image's packages are unknown, so the code's imports are not checked.")
        return
    locked = lock.packages if lock else []
    available = {*_STANDARD, *MODULES_OF_BASE}
    available.update(*(package.modules for package in image_packages(image).values()))
    available.update(*(package.modules or [package.name.replace("-", "_")] for package in locked))
    # Code may put any of its folders on the path.
    available.update(
        part.partition(".")[0] for name in code.names if re.search(r"\.(py|so)$", name) for part in name.split("/")
    )
    with zipfile.ZipFile(io.BytesIO(code.archive)) as archive:
        sources = {name: archive.read(name) for name in code.names if name.endswith(".py")}
    imports = list(_imports_from(PurePosixPath(re.sub(r":\w+$", "", entry)), sources))
    # A source package, or a folder that the code puts on the path, may provide any name.
    may_have_more = any(package.modules is None for package in locked) or any(
        re.search(rb"sys\.(path|modules)\b|addsitedir", sources[file]) for file in {file for _, file, _, _ in imports}
    )
    missing: dict[str, str] = {}
    for module, file, line, is_sure in sorted(imports, key=lambda found: not found[3]):
        if module not in available and module not in missing:
            missing[module] = f"{file} imports {module} on line {line}"
            if is_sure and not may_have_more:
                others = {found[0] for found in imports if found[3]} - available - {module}
                raise _refusal(missing[module], [module, *sorted(others)], lock is not None)
    for place in missing.values():
        note(f"warning: {place}, which pods seem to lack. If that line runs, add its package to --requirements.")


def _refusal(place: str, modules: list[str], has_requirements: bool) -> UserError:
    names = ", ".join(_DISTRIBUTIONS.get(module, module) for module in modules)
    file = "the --requirements file" if has_requirements else "a file, and pass that as --requirements"
    return UserError(
        f"{place}, which neither the image, --requirements nor --code has.\n"
        f"List the packages for {names} in {file}. A module of your own must be in --code, and not git-ignored."
    )


def _imports_from(entry: PurePosixPath, sources: dict[str, bytes]) -> Iterator[tuple[str, str, int, bool]]:
    """The top-level module, file and line of each import that `entry` leads to, and whether it is sure to run."""
    pending, seen = [(entry, "", True)], set()
    while pending:
        path, package, is_reached = visit = pending.pop()
        if visit in seen or str(path) not in sources:
            continue
        seen.add(visit)
        try:
            tree = ast.parse(sources[str(path)])
        except (SyntaxError, ValueError, RecursionError):
            # The pods' Python may be newer, and understand it.
            continue
        for node, is_sure in _Walk(tree, path == entry).block(tree.body, is_reached):
            for name in (name for name in imported_by(node, package) if all(map(str.isidentifier, name.split(".")))):
                yield name.partition(".")[0], str(path), node.lineno, is_sure
                for root in dict.fromkeys([entry.parent, PurePosixPath()]):
                    stem = root / name.replace(".", "/")
                    files = {stem / "__init__.py": name, stem.with_suffix(".py"): name.rpartition(".")[0]}
                    if found := next((file for file in files if str(file) in sources), None):
                        pending.append((found, files[found], is_sure))
                        break


class _Walk:
    """The imports of one file that are not guarded, each with whether nothing but an error can keep it from running."""

    def __init__(self, tree: ast.Module, is_entry: bool) -> None:
        self._is_entry = is_entry
        self._uncalled = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}

    def block(self, nodes: Iterable[ast.AST], is_sure: bool) -> Iterator[tuple[ast.stmt | ast.expr, bool]]:
        for node in nodes:
            yield from self._node(node, is_sure)
            if is_sure and not isinstance(node, _Function | ast.ClassDef):
                is_sure = not any(isinstance(inner, ast.Return) for inner in ast.walk(node))

    def _node(self, node: ast.AST, is_sure: bool) -> Iterator[tuple[ast.stmt | ast.expr, bool]]:
        children = ast.iter_child_nodes(node)
        match node:
            case ast.Import() | ast.ImportFrom():
                yield node, is_sure
            case ast.Call():
                yield node, False
                if is_sure and isinstance(node.func, ast.Name) and (called := self._uncalled.pop(node.func.id, None)):
                    yield from self.block(called.body, True)
                yield from self.block(children, is_sure)
            case ast.If() if "TYPE_CHECKING" in ast.unparse(node.test):
                yield from self.block(node.orelse, False)
            case ast.If() if ast.unparse(node.test) == "__name__ == '__main__'":
                yield from self.block(node.body if self._is_entry else node.orelse, is_sure)
            case ast.Try() | ast.TryStar() if any(_catches_imports(handler.type) for handler in node.handlers):
                yield from self.block(node.finalbody, is_sure)
            case ast.With() if any(re.search("suppress", ast.unparse(item)) for item in node.items):
                pass
            case ast.FunctionDef():
                yield from self.block(node.body, is_sure and self._is_entry and node.name in _HOOKS)
            case ast.ClassDef() | ast.Expr() | ast.Assign() | ast.AnnAssign() | ast.Return():
                yield from self.block(children, is_sure)
            case _:
                yield from self.block(children, False)


def _catches_imports(caught: ast.expr | None) -> bool:
    return caught is None or bool(re.search(r"ImportError|ModuleNotFoundError|Exception", ast.unparse(caught)))
