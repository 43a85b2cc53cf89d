"""Loads timm, Transformers and PEFT models. No code in their files is run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from nc_extension.comparison.libraries import (
    is_transformers,
    merged_adapter,
    n_classes_of,
    set_n_classes,
)
from nc_extension.comparison.matching import mismatches
from nc_extension.errors import InputError, RunError, explained, one_line, some
from nc_extension.files import read_json
from nc_extension.nets.weights import State, read_backbone

WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.txt",
    "preprocessor_config.json",
)


@dataclass(frozen=True)
class Loaded:
    """A model from the command line."""

    given: str
    net: nn.Module
    reads_text: bool = False
    processor: Any = None
    """The tokenizer or image processor that came with a Transformers model."""
    untrained: frozenset[str] = frozenset()
    """The tensors that its files lack, and that are therefore random."""


def load_pair(before: str, after: str, architecture: str | None) -> tuple[Loaded, Loaded]:
    """Load both models. A weights file or an adapter takes what it lacks from the other one."""
    before, after = whole_model(before), whole_model(after)
    if is_weights_file(before):
        if architecture is None and is_weights_file(after):
            raise InputError(
                f"{before} and {after} are both weights files; say which model they are for, as in "
                "--architecture timm:resnet18"
            )
        like = _load(architecture or after, None, pretrained=False)
        earlier = _load(before, like)
    else:
        earlier = _load(before, None)
    later = _load(after, earlier)
    for model in (earlier, later):
        if model.untrained:
            raise InputError(
                f"{model.given} has no weights for {some(sorted(model.untrained))}, so it is not a "
                "trained classifier; give a model that was saved with its classification head"
            )
    if earlier.reads_text != later.reads_text:
        raise InputError(f"only one of {before} and {after} reads text; give two of one kind")
    return _with_processors(earlier, later)


def whole_model(given: str) -> str:
    """Take the folder for a file that Transformers or PEFT saved, since they rename its tensors."""
    path = Path(given).expanduser()
    config = path.parent / "config.json"
    if path.name == "model.safetensors" and path.is_file() and config.is_file():
        return str(path.parent) if "model_type" in read_json(config) else given
    return str(path.parent) if path.name == "adapter_model.safetensors" else given


def _load(given: str, other: Loaded | None, pretrained: bool = True) -> Loaded:
    path = Path(given).expanduser()
    with loading(given):
        if given.startswith("timm:"):
            return _timm(given, given.removeprefix("timm:"), pretrained)
        if is_weights_file(given):
            if other is None:
                raise InputError(f"{given} is a weights file; name a model in its place")
            return _weights_file(given, path, other)
        if (path / ADAPTER_CONFIG).is_file():
            return _adapter(given, path, other)
        check_is_model(given)
        config = read_json(path / "config.json") if path.is_dir() else {}
        if "architecture" in config and "model_type" not in config:
            return _timm(given, f"local-dir:{path}", True)
        return _transformers(given)


def check_is_model(given: str) -> None:
    """Refuse a path that is no model's folder. Anything else is taken for a name on the hub."""
    path = Path(given).expanduser()
    if not path.is_dir():
        if given.startswith((".", "/", "~")) or Path(path.parts[0]).is_dir():
            raise InputError(f"{given} does not exist; check the path")
    elif not (path / "config.json").is_file():
        inside = sorted(child.name for child in path.iterdir())
        raise InputError(
            f"{given} has no config.json or {ADAPTER_CONFIG}, and holds {some(inside)}; give "
            "the folder that the model was saved to, or a weights file"
        )


def is_weights_file(given: str) -> bool:
    return given.lower().endswith(WEIGHTS_SUFFIXES) or Path(given).expanduser().is_file()


@contextmanager
def loading(given: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's clients and the libraries' loaders share no error type
        if isinstance(known := explained(error), RunError):
            raise known from error
        raise InputError(
            f"can't load {given} ({one_line(error)[:240]}); give timm:NAME, a Transformers name, a "
            "folder that timm, Transformers or PEFT saved, or a weights file"
        ) from error


def _require(package: str, given: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{given} needs the package {package}; run pip install {package}")


def _timm(given: str, name: str, pretrained: bool) -> Loaded:
    import timm

    net = timm.create_model(name, pretrained=pretrained)
    if not n_classes_of(net):
        raise InputError(f"{given} has no classification head; give a trained classifier")
    return Loaded(given, net.eval())


def _expanded(given: str) -> str:
    return str(Path(given).expanduser())


def transformers_config(given: str) -> Any:
    _require("transformers", given)
    import transformers

    transformers.logging.set_verbosity(logging.ERROR)  # what it would list, we refuse
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(_expanded(given), trust_remote_code=False)
    # The attention that a config names may be a kernel on the hub, which is code.
    config._attn_implementation = None
    return config


def from_pretrained(auto: Any, given: str, **options: Any) -> tuple[Any, frozenset[str]]:
    """Load a Transformers model, and return it with the names of the tensors that it lacks."""
    options |= {"config": transformers_config(given), "trust_remote_code": False}
    net, report = auto.from_pretrained(_expanded(given), output_loading_info=True, **options)
    return net.eval(), frozenset(report["missing_keys"])


def _transformers(given: str) -> Loaded:
    config, name = transformers_config(given), _expanded(given)
    import transformers

    if getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
        raise InputError(
            f"{given} is for {config.problem_type}; give a classifier with one label a sample"
        )
    reads_text = type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    auto: Any = transformers.AutoModelForImageClassification
    processors: Any = transformers.AutoImageProcessor
    if reads_text:
        auto, processors = (
            transformers.AutoModelForSequenceClassification,
            transformers.AutoTokenizer,
        )
    net, missing = from_pretrained(auto, given)
    is_bare = Path(name).is_dir() and not any(Path(name, file).exists() for file in PROCESSOR_FILES)
    processor = None if is_bare else processors.from_pretrained(name, trust_remote_code=False)
    return Loaded(given, net, reads_text, processor, missing)


def _weights_file(given: str, path: Path, like: Loaded) -> Loaded:
    net = deepcopy(like.net)
    state = read_backbone(path, net.state_dict(), "the model")
    _fit_head(net, state)
    if faults := mismatches(_needed(net.state_dict()), _needed(state), "the model", "the file"):
        raise InputError(
            f"{given} does not have the backbone of {like.given}: {faults}; give the weights of a "
            "fine-tuned copy of that model, or call nc.compare on the two modules"
        )
    net.load_state_dict(state, strict=False)
    return replace(like, given=given, net=net, untrained=frozenset())


def _needed(state: State) -> State:
    """Leave out the counters that some versions of a library save and others do not."""
    optional = ("num_batches_tracked", "position_ids")
    return {name: value for name, value in state.items() if not name.endswith(optional)}


def adapter_config(given: str) -> dict[str, Any]:
    """Return an adapter's configuration, once it is known that PEFT can load it safely."""
    _require("peft", given)
    path = Path(given).expanduser()
    config = read_json(path / ADAPTER_CONFIG)
    if config.get("megatron_config"):
        raise InputError(f"{given} names a Python module to import; merge the adapter yourself")
    if not any(path.glob("adapter_model.*")):
        raise InputError(f"{given} has no adapter_model.safetensors; save the adapter again")
    return config


def _adapter(given: str, path: Path, other: Loaded | None) -> Loaded:
    named = adapter_base(given, other.given if other else None)
    import peft

    base = other if other and named == other.given else _load(named, None)
    saved = peft.load_peft_weights(str(path), device="cpu")
    state = {name.removeprefix("base_model.model."): value for name, value in saved.items()}
    net = deepcopy(base.net)
    _fit_head(net, state)
    adapted = peft.PeftModel.from_pretrained(net, str(path), torch_device="cpu")
    merged = merged_adapter(adapted).eval()
    return replace(base, given=given, net=merged, untrained=base.untrained - state.keys())


def adapter_base(adapter: str, before: str | None) -> str:
    """Return the model that an adapter names. That is BEFORE if it names none, or has moved."""
    named = adapter_config(adapter).get("base_model_name_or_path")
    if before is not None and not (Path(before).expanduser() / ADAPTER_CONFIG).exists():
        path, own = Path(named or ""), Path(before).expanduser()
        has_moved = not path.exists() and path.name == own.name
        if not named or has_moved or path.resolve() == own.resolve():
            return before
    if not named or (Path(named) / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{adapter} names no base model; set base_model_name_or_path in its config"
        )
    if named.startswith((".", "/", "~")) and not Path(named).expanduser().exists():
        raise InputError(
            f"{adapter} was trained over {named}, which is not here; set base_model_name_or_path "
            f"in its {ADAPTER_CONFIG} to that model's name or folder"
        )
    return named


def _fit_head(net: nn.Module, state: State) -> None:
    """Give the network's last linear layer as many outputs as the saved one has."""
    n_classes = n_classes_of(net)
    for name, layer in reversed([*net.named_modules()]):
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == n_classes:
            saved = state.get(f"{name}.weight")
            if saved is not None and len(saved) != n_classes:
                _resize(layer, len(saved))
                set_n_classes(net, len(saved))
            return


def _resize(layer: nn.Linear | nn.Conv2d, n_outputs: int) -> None:
    for name, old in [*layer.named_parameters()]:
        setattr(layer, name, nn.Parameter(old.new_zeros(n_outputs, *old.shape[1:])))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", n_outputs)


def _with_processors(before: Loaded, after: Loaded) -> tuple[Loaded, Loaded]:
    """Give a model that was saved without its tokenizer or image processor the other one's."""
    if not is_transformers(before.net):
        return before, after
    first, second = (model.processor for model in (before, after))
    if first is None and second is None:
        what = "tokenizer" if before.reads_text else "image processor"
        raise InputError(f"neither model has a {what}; save one into {before.given}")
    first, second = second if first is None else first, first if second is None else second
    if before.reads_text and first.get_vocab() != second.get_vocab():
        raise InputError(
            f"{before.given} and {after.given} have different tokenizers; give a model and a "
            "fine-tuned copy of it"
        )
    return replace(before, processor=first), replace(after, processor=second)
