"""Finds a backbone's tensors in a checkpoint, whatever wraps them or prefixes their keys."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nc_extension.errors import InputError, one_line, some, warn
from nc_extension.inputs.tensor_files import load_saved
from nc_extension.nets.spare_tensors import inside_backbone

State = dict[str, Tensor]

WRAPPERS = {"module", "_orig_mod"}
"""What DataParallel and torch.compile put into keys, at any depth."""
MAIN_COPY = {"state_dict", "model_state_dict", "model", "net", "body", "backbone", "encoder"}
"""A prefix of these words alone marks the trained network, beside an average or a teacher."""
REMEDY = "a .safetensors file, or a .pt from torch.save(model.state_dict(), path)"


def read_backbone(path: Path, keys: Collection[str], given_as: str = "--weights") -> State:
    """Return the tensors under the prefix that matches the most `keys`, without that prefix.

    `given_as` is the file's name on the command line, for the messages.
    """
    tensors = _read(path, given_as)
    matches: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        for start in (0, *(i + 1 for i, letter in enumerate(name) if letter == ".")):
            if name[start:] in keys:
                matches[name[:start]].append(name[start:])
    most = max(map(len, matches.values()), default=0)
    if 2 * most <= len(keys):  # perhaps in another library's names, which timm can translate
        return _under(_outer_prefix(tensors), tensors)

    copies = {p: _under(p, tensors) for p, found in matches.items() if len(found) == most}
    first = min(copies, key=len)
    if all(_same(copies[first], other, matches[first]) for other in copies.values()):
        return copies[first]
    main = [prefix for prefix in copies if set(prefix.split(".")[:-1]) <= MAIN_COPY]
    if len(main) != 1:
        raise InputError(
            f"{given_as} {path} holds several networks, under {some(copies)}; save one by itself"
        )
    warn(f"{path} holds several networks, under {some(copies)}: taking {main[0]!r}.")
    return copies[main[0]]


def check_spare(body: nn.Module, path: Path, state: State, unused: Iterable[str]) -> None:
    """Refuse a file whose backbone has tensors that `body` has no place for."""
    if inside := inside_backbone(body, unused, state):
        raise InputError(
            f"--weights {path} comes from a larger network, with {some(inside)}, for which this "
            "--backbone has no place; give the --backbone that has them, merge them into its "
            "weights, or remove them from the file if the features don't depend on them"
        )


def check_loaded(
    body: nn.Module, path: Path, state: State, missing: list[str], unused: list[str]
) -> None:
    """Refuse weights that leave a tensor random, come from a larger network, or are not finite."""
    if missing:
        raise InputError(
            f"--weights {path} lacks {len(missing)} of the backbone's {len(body.state_dict())} "
            f"tensors: {some(missing)}{f'. It has {some(unused)}' if unused else ''}; "
            "give weights of this --backbone"
        )
    check_spare(body, path, state, unused)
    if broken := [name for name, value in body.named_parameters() if not value.isfinite().all()]:
        raise InputError(
            f"--weights {path} has NaN or infinity in {some(broken)}; give a checkpoint with "
            "finite weights"
        )


def load_body(body: nn.Module, path: Path) -> None:
    state = read_backbone(path, body.state_dict())
    try:
        missing, unused = body.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise misfit(path, error) from error
    check_loaded(body, path, state, missing, unused)


def misfit(path: Path, error: Exception) -> InputError:
    return InputError(
        f"--weights {path} does not fit the backbone ({one_line(error)[:240]}); give weights that "
        "were saved from this --backbone"
    )


def _read(path: Path, given_as: str) -> State:
    if tensors := dict(_flattened(load_saved(path, f"give {given_as} {REMEDY}"), ())):
        return tensors
    raise InputError(f"{given_as} {path} holds no named tensors; save a state dict")


def _flattened(saved: Any, words: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, Tensor) and words:
        yield ".".join(word for word in words if word not in WRAPPERS), saved
    elif isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _flattened(value, (*words, *str(key).split(".")))
    elif isinstance(saved, list | tuple):
        for index, value in enumerate(saved):
            yield from _flattened(value, (*words, f"[{index}]"))


def _outer_prefix(tensors: State) -> str:
    prefixes = ("state_dict.", "model_state_dict.", "model.")
    return next((p for p in prefixes if any(name.startswith(p) for name in tensors)), "")


def _under(prefix: str, tensors: State) -> State:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _same(a: State, b: State, keys: list[str]) -> bool:
    return a is b or all(key in b and torch.equal(a[key], b[key]) for key in keys)
