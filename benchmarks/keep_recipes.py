"""Held-out accuracy of both recipes of `er_keep`, from which its defaults follow.

python -m benchmarks.keep_recipes digits          # trains the rows whose flags hold this word
python -m benchmarks.keep_recipes intents --clinc oos-eval/data/data_full.json

Each row of keep_recipes.csv is one run of `nc-extension train --model er_keep` with its flags.
A row with `tall_factor` also multiplies Muon's step by √max(1, rows / columns).
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from torch import Tensor

from benchmarks.corrected_recipes import embed_intents
from nc_extension.config import resolve
from nc_extension.config.flags import parse_known
from nc_extension.hosts.builtin import train
from nc_extension.methods import muon

RESULTS = Path(__file__).with_suffix(".csv")
_UNSCALED = muon.orthogonalised


def with_tall_factor(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    return _UNSCALED(matrix.T).T * (rows / columns) ** 0.5 if rows > columns else _UNSCALED(matrix)


def save_intents(clinc: Path, path: Path) -> None:
    """Write the intents' embeddings as a features file. --holdout replaces its test split."""
    embeddings = embed_intents(clinc).numpy()
    x, y = np.concatenate(embeddings), np.arange(len(embeddings)).repeat(embeddings.shape[1])
    np.savez(path, train_features=x, train_labels=y, test_features=x, test_labels=y)


def accuracy(flags: str, seed: int, recipe: int, *, tall_factor: bool) -> float:
    given, _ = parse_known(["--model", "er_keep", *flags.split()], "keep_recipes")
    step = with_tall_factor if tall_factor else _UNSCALED
    with tempfile.TemporaryDirectory() as folder, patch.object(muon, "orthogonalised", step):
        settings = resolve(**given, seed=seed, recipe=recipe, nc_every=0, threads=1, run_dir=folder)
        summary = train(settings).summary
    assert summary is not None
    return round(statistics.mean(summary["accuracy"]["head"][-1]), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("word", help="train the rows whose flags hold this word")
    parser.add_argument("--clinc", type=Path, help="CLINC150's data_full.json, for intents.npz")
    arguments = parser.parse_args()
    if arguments.clinc:
        save_intents(arguments.clinc, Path("intents.npz"))
    table = pd.read_csv(RESULTS)
    for index, row in table[table["flags"].str.contains(arguments.word, regex=False)].iterrows():
        found = accuracy(row["flags"], row.seed, row.recipe, tall_factor=row.tall_factor)
        print(f"{row['flags']}, seed {row.seed}, recipe {row.recipe}: {found}, was {row.accuracy}")
        table.loc[index, "accuracy"] = found
        table.to_csv(RESULTS, index=False)


if __name__ == "__main__":
    main()
