"""Measure a tiny BERT that learns made-up sentences, in three tasks of two classes."""

import random

from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

from nc_extension.integrations.transformers import ForgettingCallback


def made_up_task(labels):
    """Make 100 sentences per label. Each label draws its token ids from a range of its own."""
    return [
        {"input_ids": random.choices(range(4 * label, 4 * label + 8), k=12), "label": label}
        for label in labels * 100
    ]


set_seed(0)
tasks = [[0, 1], [2, 3], [4, 5]]
train_sets = [made_up_task(labels) for labels in tasks]
test_sets = [made_up_task(labels) for labels in tasks]

size = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
model = BertForSequenceClassification(BertConfig(vocab_size=30, num_labels=6, **size))
arguments = TrainingArguments("trainer", learning_rate=0.005, save_strategy="no", report_to=[])

callback = ForgettingCallback(train_sets, test_sets, "runs/bert", name="fine-tuning", buffer_size=0)
for task_set in train_sets:
    Trainer(model, arguments, train_dataset=task_set, callbacks=[callback]).train()
