"""Keeps programs working that import from where an earlier release had things.

Nothing in the package uses these old paths. `moves.py` lists them, and the other files here adapt
the classes whose shape has changed.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from nc_extension.compat.moves import MOVED_MODULES, MOVED_NAMES
from nc_extension.compat.spellings import OLD_SPELLINGS

PREFIX = "nc_extension."
CHANGED_MODULES = {*MOVED_MODULES, *MOVED_NAMES, *OLD_SPELLINGS}


class OldPathFinder(MetaPathFinder):
    """Serves the modules that have moved, and those that have lost a name to another module."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        old = fullname.removeprefix(PREFIX)
        if old == fullname or old not in CHANGED_MODULES:
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is None or spec.origin is None:  # a folder that only __pycache__ keeps is gone too
            return ModuleSpec(fullname, _OldPathLoader(old, None), is_package=True)
        spec.loader = _OldPathLoader(old, spec.loader)
        return spec


class _OldPathLoader(Loader):
    def __init__(self, old: str, source: Loader | None) -> None:
        self._old, self._source = old, source

    def exec_module(self, module: ModuleType) -> None:
        if self._source is not None:
            assert module.__spec__ is not None
            # Tracebacks, and reading a package's data files, need its ordinary loader.
            module.__loader__ = module.__spec__.loader = self._source
            self._source.exec_module(module)
        if self._old in OLD_SPELLINGS:
            OLD_SPELLINGS[self._old](module)
        vars(module)["__getattr__"] = partial(self._find, module)

    def _find(self, module: ModuleType, name: str) -> Any:
        if name == "__all__":
            return self._public_names(module)
        if place := MOVED_NAMES.get(self._old, {}).get(name):
            home, _, new_name = place.partition(":")
            return getattr(import_module(PREFIX + home), new_name or name)
        if self._old in MOVED_MODULES and not name.startswith("__"):
            return getattr(import_module(PREFIX + MOVED_MODULES[self._old]), name)
        raise AttributeError(f"module {PREFIX + self._old!r} has no attribute {name!r}")

    def _public_names(self, module: ModuleType) -> list[str]:
        names = {*vars(module), *MOVED_NAMES.get(self._old, {})}
        if self._old in MOVED_MODULES:
            names |= vars(import_module(PREFIX + MOVED_MODULES[self._old])).keys()
        return sorted(name for name in names if not name.startswith("_"))


def install() -> None:
    """Make the old import paths work from now on."""
    sys.meta_path.insert(0, OldPathFinder())
