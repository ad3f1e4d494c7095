"""The function that `waypost run` names, with the source that it needs, for nodes that lack the files.

The driver never imports it. Workers import it as it was when the job began, under its real path, so a worker that
joins after the files were edited still runs the same code as the others.
"""

import ast
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.abc import SourceLoader
from importlib.machinery import FileFinder, ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from waypost.elastic.driver.runtime_env import local_folder
from waypost.errors import UsageError, did_you_mean
from waypost.runtime.ray_connection import rays_copy_of

_MAX_SOURCE_BYTES = 64 << 20
_MAX_VALUE_CHARACTERS = 1 << 16
# Stands for a working directory that only the nodes unpack.
_ARCHIVE = "/<working directory>"


@dataclass(frozen=True)
class Program:
    """The user's function by name, with its source files. It is pickled and sent to the workers."""

    folder: str  # where imports start from; the function is in `file`, or else in `module`
    file: str | None
    module: str
    function: str
    argv: list[str]
    directory: str
    sources: dict[str, bytes]  # by path
    copied: str | None = None  # a folder of which each worker starts in Ray's copy, so that paths in it are moved there

    def __call__(self, job: Any) -> Any:
        return _load(vars(self))(job)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling imports the program, so that a spare has done so before it is needed."""
        return _load, (vars(self),)


def program_of(target: str, arguments: Sequence[str], working_dir: str | None = None) -> Program:
    where, _, function = target.rpartition(":")
    if not where or not function.isidentifier():
        raise UsageError(f"name a function as FILE.py:FUNCTION or MODULE:FUNCTION, not {target!r}")
    here, file = os.getcwd() if working_dir is None else local_folder(working_dir) or _ARCHIVE, None
    is_file, argv = where.endswith(".py") or os.sep in where, [where, *arguments]
    copied = rays_copy_of(here) if working_dir is None else here
    if here == _ARCHIVE and not os.path.isabs(where):
        if not is_file:
            return Program(here, None, where, function, argv, here, {}, copied)
        file = os.path.normpath(os.path.join(here, where))
        return Program(os.path.dirname(file), file, Path(file).stem, function, argv, here, {}, copied)
    if is_file:
        inside = os.path.join(here, where := os.path.expanduser(where))
        file = os.path.realpath(where if os.path.exists(where) and not os.path.exists(inside) else inside)
        folder, module, first = os.path.dirname(file), Path(file).stem, [file]
    else:
        folder, module, parts = here, where, where.split(".")
        if not all(part.isidentifier() for part in parts) or not _is_importable(parts[0], here):
            raise UsageError(f"there is no module {where!r} here or on Python's path; a file's name ends in .py")
        first = list(_files_of(here, parts))
    sources = _sources_from(folder, first)
    stem = os.path.join(folder, *module.split("."))
    for path in [file] if file else [path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in sources]:
        _check_defines(path, sources[path], function)
    return Program(folder, file, module, function, argv, here, sources, copied)


def _is_importable(name: str, folder: str) -> bool:
    with suppress(ValueError):
        return bool(PathFinder.find_spec(name, [folder]) or find_spec(name))
    return False


def _sources_from(folder: str, first: Sequence[str]) -> dict[str, bytes]:
    """Read the files `first`, and all under `folder` that their import statements lead to."""
    sources: dict[str, bytes] = {}
    waiting, room = list(first), _MAX_SOURCE_BYTES
    while waiting:
        if (path := waiting.pop()) in sources:
            continue
        try:
            with open(path, "rb") as file:
                sources[path] = file.read(room + 1)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if (room := room - len(sources[path])) < 0:
            raise UsageError(f"with {path} the source is too large to send; install it on the nodes as a package")
        # A worker reports the error, if it does import this file.
        with suppress(SyntaxError, ValueError, RecursionError):
            for start, parts in _imports_of(ast.parse(sources[path]), path, folder):
                waiting += _files_of(start, parts)
    return sources


def _imports_of(tree: ast.AST, path: str, folder: str) -> Iterator[tuple[str, list[str]]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((folder, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(Path(path).relative_to(folder).parts):
            start = str(Path(path).parents[node.level - 1]) if node.level else folder
            parts = node.module.split(".") if node.module else []
            yield from ((start, [*parts, alias.name]) for alias in node.names)


def _files_of(folder: str, parts: Sequence[str]) -> Iterator[str]:
    # A worker has imported waypost before it sees any of this.
    for part in parts if parts[0] != "waypost" else ():
        folder = os.path.join(folder, part)
        yield from filter(os.path.isfile, (f"{folder}/__init__.py", f"{folder}.py"))


def _check_defines(path: str, source: bytes, function: str) -> None:
    """Catch a misspelt function before a cluster starts. This is only a guess; the worker's import decides."""
    try:
        nodes = list(ast.walk(ast.parse(source, path)))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid Python: {error}") from None
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    bound = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if not {function, "*", "__getattr__"} & (defined | bound):
        raise UsageError(f"{path} defines no function {function}{did_you_mean(function, defined)}")


class _Loader(SourceLoader):
    def __init__(self, path: str, source: bytes) -> None:
        self._path, self._source = path, source

    def get_filename(self, name: str | None = None) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        return self._source if path == self._path else Path(path).read_bytes()


class _Finder(FileFinder):
    """Finds one folder's modules: first among the sources that were sent, and then on this node's disk."""

    def __init__(self, sources: dict[str, bytes], folder: str, hooks: Sequence[Callable[[str], Any]]) -> None:
        super().__init__(folder)
        self._sources, self._on_disk = sources, None
        for hook in hooks:
            with suppress(ImportError):
                self._on_disk = self._on_disk or hook(folder)

    def invalidate_caches(self) -> None:
        if self._on_disk:
            self._on_disk.invalidate_caches()

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if path in self._sources:
                return spec_from_file_location(fullname, path, loader=_Loader(path, self._sources[path]))
        spec: ModuleSpec | None = self._on_disk.find_spec(fullname, target) if self._on_disk else None
        if spec is None and any(path.startswith(stem + os.sep) for path in self._sources):
            spec = ModuleSpec(fullname, None, is_package=True)
            spec.submodule_search_locations = [stem]
        return spec


def _load(fields: dict[str, Any]) -> Callable[[Any], Any]:
    program = _moved_to_copy(Program(**fields))
    sys.argv = list(program.argv)
    with suppress(OSError):
        os.chdir(program.directory)
    _serve_imports(program)
    try:
        with _explaining_imports(program.folder):
            module = _import_file(program.file, program) if program.file else import_module(program.module)
    except SystemExit as error:
        raise UsageError(f"{program.argv[0]} exited with {error.code!r} when imported; check its arguments") from None
    if not callable(function := getattr(module, program.function, None)):
        raise UsageError(f"{program.argv[0]} has no function {program.function}")
    return partial(_call, function, program.folder)


def _moved_to_copy(program: Program) -> Program:
    """The program with its paths in this node's copy of the working directory, where the files beside them are."""
    if (copied := program.copied) is None or (copy := rays_copy_of(os.getcwd())) is None:
        return program

    def moved(path: str) -> str:
        return str(copy / Path(path).relative_to(copied)) if Path(path).is_relative_to(copied) else path

    sources = {moved(path): source for path, source in program.sources.items()}
    file = program.file and moved(program.file)
    return replace(
        program, folder=moved(program.folder), file=file, directory=moved(program.directory), sources=sources
    )


@contextmanager
def _explaining_imports(folder: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        error.msg = f"{error}; install it on every node, as only what import statements name under {folder} is sent"
        raise


def _serve_imports(program: Program) -> None:
    parents = {str(parent) for path in program.sources for parent in Path(path).parents}
    folders, hooks = {path for path in parents if Path(path).is_relative_to(program.folder)}, list(sys.path_hooks)

    def hook(folder: str) -> _Finder:
        if folder not in folders:
            raise ImportError
        return _Finder(program.sources, folder, hooks)

    sys.path_hooks.insert(0, hook)
    for folder in folders:
        sys.path_importer_cache.pop(folder, None)
    sys.path.insert(0, program.folder)


def _import_file(path: str, program: Program) -> ModuleType:
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == path:
            return module
    name = "__waypost_main__" if program.module in sys.modules or "." in program.module else program.module
    if path not in program.sources and not os.path.isfile(path):
        raise UsageError(f"the working directory has no file {program.argv[0]}")
    source = program.sources[path] if path in program.sources else Path(path).read_bytes()
    spec = ModuleSpec(name, loader := _Loader(path, source), origin=path)
    spec.has_location = True
    sys.modules[name] = module = module_from_spec(spec)
    loader.exec_module(module)
    return module


def _call(function: Callable[[Any], Any], folder: str, job: Any) -> Any:
    """Call the function, and reduce its value to JSON's types, since the driver lacks the program's classes."""
    with _explaining_imports(folder):
        value = function(job)
    with suppress(TypeError, ValueError, RecursionError):
        if len(text := json.dumps(value, default=_plain)) <= _MAX_VALUE_CHARACTERS:
            return json.loads(text, parse_constant=str)
    return f"<{type(value).__name__}>"


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else f"<{type(value).__name__}>"
