"""The released names of a few attributes and keywords that have been renamed since.

These classes are still where they were released, and a subclass would not do for them: the package
itself makes and raises their instances. So each gets its old names when its module is loaded.
"""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from types import ModuleType
from typing import Any


def _for_subject(module: ModuleType) -> None:
    subject = module.Subject
    subject.__init__ = _with_old_keyword(subject.__init__, "rule", "own_classifier")
    subject.read = _with_old_keyword(subject.read, "by_rule", "by_own_classifier")
    subject.rule = _alias_of("own_classifier")


def _for_scored(module: ModuleType) -> None:
    scored = module.Scored
    scored.__init__ = _with_old_keyword(scored.__init__, "rules", "classifiers")
    scored.rules = _alias_of("classifiers")


def _for_run_folder(module: ModuleType) -> None:
    folder = module.RunFolder
    folder.save_rules = _with_old_keyword(folder.save_classifiers, "rules", "classifiers")


def _for_damaged(module: ModuleType) -> None:
    damaged = module.Damaged
    damaged.__init__ = _with_old_keyword(damaged.__init__, "mend", "remedy")


OLD_SPELLINGS = {
    "monitor.subject": _for_subject,
    "readouts.scoring": _for_scored,
    "store.run_folder": _for_run_folder,
    "store.stored": _for_damaged,
}
"""For each such module, the function that adds its old names."""


def _with_old_keyword(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    """Wrap a function so that it takes either keyword, and keeps its released signature."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if old in keywords:
            keywords[new] = keywords.pop(old)
        return function(*arguments, **keywords)

    current = signature(function)
    released = [p.replace(name=old) if p.name == new else p for p in current.parameters.values()]
    vars(call)["__signature__"] = current.replace(parameters=released)
    return call


def _alias_of(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, to: setattr(self, name, to))
