"""Measure the peak memory of `nc-extension compare` on GPT-2, at two amounts of text.

python -m benchmarks.language.memory --data_root DATA [TOKENS ...]

The old text is WikiText-2, in documents that fill a window of 1,024 tokens, and the new text is
Python code. TOKENS is the size of the old text. Each size is a process of its own, which
diagnoses, repairs, and writes the page and the model. Its row replaces the one in memory.csv.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from transformers import AutoTokenizer

from benchmarks.language import corpora
from benchmarks.language.cases import GPT2, Case, trained
from benchmarks.language.tables import MEMORY

SIZES = (10_240, 102_400)
WINDOW = 1024


def write_texts(folder: Path, data_root: Path, n_tokens: int) -> None:
    """Write this many old tokens, and a new document for every 512 of them."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    text = "\n".join(line for article in corpora.wikipedia(data_root) for line in article)
    ids = tokenizer(text, verbose=False).input_ids
    old = [tokenizer.decode(ids[start : start + WINDOW]) for start in range(0, n_tokens, WINDOW)]
    code = corpora.code(data_root)
    for name, texts in (("old", old), ("new", [*code.held_out, *code.train][: n_tokens // 512])):
        lines = [json.dumps({"text": own}) for own in texts]
        (folder / f"{name}.jsonl").write_text("\n".join(lines), encoding="utf-8")


def measure(after: Path, data_root: Path, n_tokens: int) -> dict[str, object]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_texts(folder, data_root, n_tokens)
        command = [sys.executable, "-m", "nc_extension", "compare", GPT2, str(after)]
        command += ["--old", f"{name}/old.jsonl", "--new", f"{name}/new.jsonl"]
        command += ["--out", f"{name}/out", "--device", "cpu"]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        if status:
            raise RuntimeError(f"the comparison of {n_tokens} tokens failed")
        repairs = pd.read_csv(folder / "out/repairs.csv")
    return {
        "tokens": n_tokens,
        "weights_gb": 2 * (after / "model.safetensors").stat().st_size / 1e9,
        "peak_gb": usage.ru_maxrss * 1024 / 1e9,  # Linux counts in KiB
        "seconds": usage.ru_utime + usage.ru_stime,
        "tried": " ".join(repairs.kind.unique()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, metavar="TOKENS")
    parser.add_argument("--data_root", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/repair"), help="for the model")
    options = parser.parse_args()
    after = options.work / "gpt2-memory"
    if not after.exists():
        case, documents = Case(GPT2, corpora.code, 2, 3e-4), corpora.code(options.data_root).train
        trained(case, AutoTokenizer.from_pretrained(GPT2), documents, 20).save_pretrained(after)
        # A child starts with its parent's peak, so measuring begins in a fresh process.
        os.execv(sys.executable, sys.orig_argv)
    for n_tokens in options.sizes:
        row = measure(after, options.data_root, n_tokens)
        stored = pd.read_csv(MEMORY).to_dict("records") if MEMORY.exists() else []
        rows = {own["tokens"]: own for own in (*stored, row)}
        pd.DataFrame([*rows.values()]).sort_values("tokens").round(2).to_csv(MEMORY, index=False)


if __name__ == "__main__":
    main()
