"""A setting's value as people type it, in the one spelling that the parser takes."""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, get_args, get_origin

from nc_extension.config.classifiers import CLASSIFIERS
from nc_extension.config.presets import DATASETS, PRESETS
from nc_extension.config.settings import OUR_BACKBONES

PERCENTAGES = ("buffer_percent", "holdout")
NAMED = {
    "preset": tuple(PRESETS),
    "dataset": (*DATASETS, *(f"nc-{name}" for name in DATASETS)),
    "backbone": OUR_BACKBONES,
    "classifier": tuple(CLASSIFIERS),
}
"""The settings that have known values, and accept other values too."""
SYNONYMS = {"classil": "cil", "taskil": "til", "domainil": "dil", "float32": "fp32"}
SYNONYMS |= {"bfloat16": "bf16"} | dict.fromkeys(("true", "yes", "1"), "on")
SYNONYMS |= dict.fromkeys(("false", "no", "0"), "off")


def respelled(name: str, annotation: Any, text: str) -> str:
    """Return the standard spelling of a value. An unclear one is left for the parser to refuse.

    >>> respelled("holdout", float, "5 %"), respelled("n_iters", int, "1e3")
    ('5', '1000')
    """
    if get_origin(annotation) is Literal:
        return _one_of(map(str, get_args(annotation)), text)
    if annotation is bool:
        return _one_of(("on", "off"), text)
    if name in NAMED:
        return _one_of(NAMED[name], text)
    if name in PERCENTAGES:
        return text.strip().removesuffix("%").strip()
    if name in ("model", "device"):
        return re.sub("^gpu", "cuda", text.strip().lower())
    if name in ("readouts", "ablate"):
        return text.lower().replace("-", "_")
    if name == "weights" and text.lower() in ("pretrained", "scratch"):
        return text.lower()
    if int in (annotation, *get_args(annotation)):
        return _whole(text)
    return text


def _one_of(choices: Iterable[str], text: str) -> str:
    def plain(word: str) -> str:
        return re.sub(r"[-_\s]", "", word.lower())

    meant = (plain(text), SYNONYMS.get(plain(text)))
    return next((choice for choice in choices if plain(choice) in meant), text)


def _whole(text: str) -> str:
    """Write 1e3 or 2500.0 as an integer. 1.000 and 1,000 depend on the country, so they stay."""
    if not re.fullmatch(r"\d+\.\d{3}", text):
        with suppress(InvalidOperation):
            number = Decimal(text)
            if number.is_finite() and number.adjusted() < 100 and number == int(number):
                return str(int(number))
    return text
