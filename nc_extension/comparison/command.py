"""`nc-extension compare`: the comparison of two models that are named on the command line."""

import argparse
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from nc_extension.comparison import folder
from nc_extension.comparison.compare import run_comparison
from nc_extension.comparison.from_files import language_data, language_models
from nc_extension.comparison.from_files.data import check_exist, examples_in, preparation
from nc_extension.comparison.from_files.models import (
    Loaded,
    is_weights_file,
    load_pair,
    whole_model,
)
from nc_extension.comparison.language.checkpoints import SavedStep, compare_checkpoints
from nc_extension.comparison.language.conclusion import concluded
from nc_extension.comparison.language.examination import Baseline, Examination, measuring
from nc_extension.comparison.libraries import label_names
from nc_extension.comparison.options import CompareOptions, refuse_unused
from nc_extension.comparison.result import Comparison
from nc_extension.errors import RunError, warn
from nc_extension.nets.device import choose_device

DEFAULT_FOLDERS = Path("comparisons")


def compare_files(options: argparse.Namespace) -> None:
    """Load the models and the data, compare them, and write the results."""
    chosen = CompareOptions(
        head=options.head,
        seed=options.seed,
        tolerance=options.tolerance,
        repair=not options.no_repair,
        same_labels={"yes": True, "no": False, None: None}[options.same_labels],
        window=options.window,
    )
    data = [*options.old, *(options.new or ())]
    check_exist(data)
    out = options.out or _unused_folder()
    folder.check(out, inputs=[Path(options.before), Path(options.after), *data])
    telling = options.after if is_weights_file(whole_model(options.before)) else options.before
    is_causal = language_models.is_causal(whole_model(telling))
    result, processors = (_language_models if is_causal else _classifiers)(options, chosen)
    folder.write(result, out, (options.before, options.after), processors)

    limit, forgetting = options.fail_above, result.summary["forgetting"]
    if limit is not None and round(forgetting, 9) > limit:
        amount = f"{forgetting:.3f} nats per token" if is_causal else f"{forgetting:.2f} points"
        name = result.summary.get("checkpoint", options.after)
        raise RunError(f"{name} forgot {amount}, above --fail_above {limit:g}")


def _language_models(
    options: argparse.Namespace, chosen: CompareOptions
) -> tuple[Comparison, tuple[Any, Any]]:
    """Return the comparison, and the two tokenizers. Each model's own reads its task's text."""
    unused = {f"--{name}": vars(options)[name] for name in ("head", "same_labels", "architecture")}
    refuse_unused("language models", **unused)
    old, new = (language_data.read_files(paths or []) for paths in (options.old, options.new))
    before, after = whole_model(options.before), whole_model(options.after)
    spreads = options.device is None and torch.cuda.is_available()
    loader = language_models.LanguageLoader(
        before, None if spreads else choose_device(options.device)
    )
    steps = language_models.checkpoints_in(after)
    tokenizers = loader.tokenizers([after, *map(str, steps)])
    old_sets = language_data.data_sets(old, tokenizers[0])
    new_sets = language_data.data_sets(new, tokenizers[1]) or None
    if not language_data.cut_alike(old | new, *tokenizers):
        raise language_models.different_tokenizers(before, after)

    with measuring():
        baseline = Baseline.of(loader.earlier, (old_sets, new_sets), tokenizers[0], chosen)
        if not steps:
            examination = Examination.of(baseline, loader.load(after))
            return concluded(examination, examination.limit), tokenizers
        checkpoints = [
            SavedStep(str(path), step, partial(loader.load, str(path)))
            for path, step in steps.items()
        ]
        return compare_checkpoints(baseline, checkpoints), tokenizers


def _classifiers(
    options: argparse.Namespace, chosen: CompareOptions
) -> tuple[Comparison, tuple[Any, Any]]:
    """Return the comparison, and the two models' tokenizers or image processors."""
    refuse_unused("classifiers", **{"--window": options.window})
    device = choose_device(options.device)
    before, after = load_pair(options.before, options.after, options.architecture)
    for model in (before, after):
        model.net.to(device)
    old = examples_in(options.old, "--old", before, may_be_renamed=False, seed=options.seed)
    new = None
    if options.new:
        has_old_names = label_names(after.net) == label_names(before.net)
        new = examples_in(
            options.new, "--new", after, may_be_renamed=has_old_names, seed=options.seed
        )
    if not before.reads_text and not _prepare_alike(before, after):
        warn(
            "The two models resize or normalise images differently. Old images are prepared as "
            f"{before.given} does it, and new ones as {after.given} does."
        )

    result = run_comparison(before.net, after.net, old, new, chosen)
    return result, (before.processor, after.processor)


def _unused_folder() -> Path:
    numbered = (DEFAULT_FOLDERS / str(number) for number in count(1))
    return next(path for path in numbered if not path.exists())


def _prepare_alike(before: Loaded, after: Loaded) -> bool:
    image = [Image.radial_gradient("L").convert("RGB")]
    return torch.equal(preparation(before)(image), preparation(after)(image))
