"""`nc-extension compare`: the comparison of two models that are named on the command line."""

import argparse
from itertools import count
from pathlib import Path

import torch
from PIL import Image

from nc_extension.comparison import folder
from nc_extension.comparison.compare import CompareOptions, run_comparison
from nc_extension.comparison.from_files.data import check_exist, examples_in, preparation
from nc_extension.comparison.from_files.models import Loaded, load_pair
from nc_extension.comparison.libraries import label_names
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
    )
    data = [*options.old, *(options.new or ())]
    check_exist(data)
    out = options.out or _unused_folder()
    folder.check(out, inputs=[Path(options.before), Path(options.after), *data])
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
    titles = (before.given, after.given)
    folder.write(result, out, titles, processors=(before.processor, after.processor))
    limit, forgetting = options.fail_above, result.summary["forgetting"]
    if limit is not None and round(forgetting, 9) > limit:
        raise RunError(
            f"{after.given} forgot {forgetting:.2f} points, above --fail_above {limit:g}"
        )


def _unused_folder() -> Path:
    numbered = (DEFAULT_FOLDERS / str(number) for number in count(1))
    return next(path for path in numbered if not path.exists())


def _prepare_alike(before: Loaded, after: Loaded) -> bool:
    image = [Image.radial_gradient("L").convert("RGB")]
    return torch.equal(preparation(before)(image), preparation(after)(image))
