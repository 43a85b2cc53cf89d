"""The fine-tunings. Each is made once, and kept in the work folder."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.language import corpora

STEPS = 150
DISTILGPT2, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Case:
    model: str
    new: Callable[[Path], corpora.Corpus]
    batch: int
    lr: float
    is_lora: bool = False


TUNED_ON = {
    "distilgpt2-full": Case(DISTILGPT2, corpora.code, 3, 2e-4),
    "smollm-lora": Case(SMOLLM, corpora.chats, 8, 2e-3, is_lora=True),
}
UNSEEN = {
    "distilgpt2-lora": Case(DISTILGPT2, corpora.requests, 24, 2e-3, is_lora=True),
    "smollm-full": Case(SMOLLM, corpora.chats, 8, 3e-4),
}
"""No setting of the repair was chosen on these."""
CASES = TUNED_ON | UNSEEN


@dataclass(frozen=True)
class FineTuning:
    before: Any
    after: Any
    tokenizer: Any
    old: list[Any]
    new: list[Any]


def fine_tuning(name: str, data_root: Path, work: Path) -> FineTuning:
    """Return a case's two models, and held-out documents. The old ones are each of one article."""
    case, folder = CASES[name], work / name
    tokenizer, new = AutoTokenizer.from_pretrained(case.model), case.new(data_root)
    if not folder.exists():
        trained(case, tokenizer, new.train, STEPS).save_pretrained(folder)
    before = load(case.model)
    after = PeftModel.from_pretrained(load(case.model), folder) if case.is_lora else load(folder)
    paragraph = 0 if name in TUNED_ON else -1
    old = [article[paragraph] for article in corpora.wikipedia(data_root) if article]
    return FineTuning(before, after, tokenizer, old, new.held_out)


def load(name: str | Path) -> Any:
    """Load a model in float32, since most processors are slow in bfloat16."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def batch_of(documents: list[Any], tokenizer: Any) -> dict[str, Tensor]:
    """Pad documents for Transformers' own loss. Of a chat, only the last turn has labels."""
    ids, labels = [], []
    for document in documents:
        if isinstance(document, str):
            own, n_given = tokenizer(document).input_ids, 0
        else:
            prompt = tokenizer.apply_chat_template(
                document[:-1], add_generation_prompt=True, tokenize=False
            )
            whole = tokenizer.apply_chat_template(document, tokenize=False).rstrip()
            own, n_given = tokenizer(whole).input_ids, len(tokenizer(prompt).input_ids)
        ids.append(torch.tensor(own))
        labels.append(torch.tensor([-100] * n_given + own[n_given:]))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def trained(case: Case, tokenizer: Any, documents: list[Any], n_steps: int) -> Any:
    """Train with AdamW, at a rate that falls to 0."""
    torch.manual_seed(0)
    model = load(case.model)
    if case.is_lora:
        config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, config)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, case.lr, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, case.lr, n_steps, pct_start=0.1, anneal_strategy="linear"
    )
    draws = random.Random(0)
    model.train()
    for _ in range(n_steps):
        optimizer.zero_grad()
        model(**batch_of(draws.sample(documents, case.batch), tokenizer)).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
    return model
