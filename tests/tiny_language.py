"""Tiny GPT-2 and Llama models that learn one made-up language, and are fine-tuned on another."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

transformers = pytest.importorskip("transformers", reason="needs the extra `transformers`")
peft = pytest.importorskip("peft", reason="needs the extra `transformers`")

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant"]
WORDS = ["<b>", "=sum", "é,", *(f"w{number}" for number in range(3, 24))]
N_TOKENS, CONTEXT = len(SPECIAL) + len(WORDS), 32
TEMPLATE = "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s>\n{% endfor %}"


def tokenizer(words=WORDS):
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: number for number, word in enumerate([*SPECIAL, *words])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE, **special
    )


def texts(language, n=60, seed=0):
    """In language k, a word is mostly followed by the one k places on, among the language's own."""
    draws, words = np.random.default_rng([language, seed]), WORDS[8 * (language - 1) :][:16]
    made = []
    for length in draws.integers(6, 20, n):
        steps = np.where(draws.random(length) < 0.8, language, draws.integers(16, size=length))
        made.append(" ".join(words[place % 16] for place in draws.integers(16) + steps.cumsum()))
    return made


OLD, NEW = texts(1), texts(2)


def untrained(kind, **changes):
    shared = {"vocab_size": N_TOKENS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    shared |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    shared |= {"max_position_embeddings": CONTEXT, "tie_word_embeddings": True}
    if kind != "gpt2":
        shared |= {"intermediate_size": 64, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shared | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def batch_of(documents, words=None):
    rows = [torch.tensor(ids) for ids in (words or tokenizer())(documents).input_ids]
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def train(model, language, steps, lr):
    batch = batch_of(texts(language, 24 * steps, seed=1))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)
    for rows in torch.arange(24 * steps).split(24):
        optimizer.zero_grad()
        model(**{key: value[rows] for key, value in batch.items()}).loss.backward()
        optimizer.step()
    model.zero_grad()
    return model


@cache
def _pretrained(kind):
    return train(untrained(kind), 1, 50, 0.01)


@cache
def _fine_tuned(kind):
    return train(pretrained(kind), 2, 30, 0.005)


def pretrained(kind):
    return deepcopy(_pretrained(kind))


def fine_tuned(kind):
    return deepcopy(_fine_tuned(kind))


def adapted(base, steps=20, **options):
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    options["fan_in_fan_out"] = base.config.model_type == "gpt2"
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    return train(model.eval(), 2, steps, 0.02)


def scored_rows(samples, data="old"):
    return samples.query(f"data == '{data}' and split == 'score'").row.tolist()


@torch.no_grad()
def own_loss(model, documents, rows, words=None):
    """Transformers' own loss on these of the documents."""
    return float(model(**batch_of([documents[row] for row in rows], words)).loss)
