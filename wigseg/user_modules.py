"""Importing user modules that register custom classes, for `--import` and `custom_imports` only."""

import sys
from collections.abc import Iterable, Sequence
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from wigseg.errors import WigsegError


def import_modules(names: Iterable[str], directories: Sequence[Path] = ()) -> None:
    """Import `.py` files or module names: installed, in `directories` or in the working directory."""
    for name in names:
        invalidate_caches()
        search_paths = list(dict.fromkeys(directory.resolve() for directory in (*directories, Path())))
        if name.endswith(".py"):
            _import_file(name, search_paths)
        else:
            _import_module(name, search_paths)


def _import_file(name: str, search_paths: list[Path]) -> None:
    path = next((search_path / name for search_path in search_paths if (search_path / name).is_file()), None)
    if path is None:
        raise WigsegError(f"{name}: no such file to import")
    if "." in path.stem:
        raise WigsegError(f"{name}: Python cannot import a file with a dot in its stem. Rename it.")
    _import_module(path.stem, [path.parent.resolve()])


def _import_module(name: str, search_paths: list[Path]) -> None:
    package_name = name.partition(".")[0]
    if not package_name:
        raise WigsegError(f"{name!r} is neither the name of a module nor a .py file")
    installed_spec = find_spec(package_name)
    local_specs = {
        search_path: spec
        for search_path in search_paths
        if (spec := PathFinder.find_spec(package_name, [str(search_path)]))
    }
    local_paths = [Path(spec.origin).resolve() for spec in local_specs.values() if spec.origin]
    if installed_spec is None or installed_spec.origin is None:
        sys.path += map(str, local_specs)  # Appended, so that local files shadow no library.
    elif package_name == name and local_paths and Path(installed_spec.origin).resolve() != local_paths[0]:
        raise WigsegError(
            f"{local_paths[0]}: has the name of another module ({installed_spec.origin}). Rename it."
        )
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, but one of its imports fails.
        raise WigsegError(
            f"{name}: no such module is installed, or in {' or '.join(map(str, search_paths))}"
        ) from error
