"""Which modules `--layers auto` takes."""

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import models

from nc_extension.monitor.layers import main_blocks


def text_model(family):
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=2)
    return getattr(transformers, f"{family}ForSequenceClassification")(config)


def numbered(prefix, *numbers):
    return [f"{prefix}{number}" for number in numbers]


EXPECTED = {
    "VGG": (models.vgg11, [*numbered("features.", 2, 5, 10, 15, 20), "classifier"]),
    "timm's VGG": (
        lambda: timm.create_model("vgg11"),
        [*numbered("features.", 2, 5, 10, 15, 20), "pre_logits"],
    ),
    "ResNet": (models.resnet18, ["conv1", "bn1", *numbered("layer", 1, 2, 3, 4)]),
    "ViT": (
        models.vit_b_16,
        ["conv_proj", *numbered("encoder.layers.encoder_layer_", *range(12)), "encoder.ln"],
    ),
    "Swin": (
        lambda: timm.create_model("swin_tiny_patch4_window7_224"),
        ["patch_embed", *numbered("layers.", 0, 1, 2, 3), "norm"],
    ),
    "BERT": (
        lambda: text_model("Bert"),
        ["bert.embeddings", *numbered("bert.encoder.layer.", 0, 1), "bert.pooler"],
    ),
    "RoBERTa": (
        lambda: text_model("Roberta"),
        ["roberta.embeddings", *numbered("roberta.encoder.layer.", 0, 1), "classifier"],
    ),
}


@pytest.mark.parametrize("family", EXPECTED)
def test_auto_takes_one_layer_for_each_stage_or_block(family):
    build, names = EXPECTED[family]
    with torch.device("meta"):
        model = build()
    *_, head = (module for module in model.modules() if isinstance(module, nn.Linear))
    assert main_blocks(model, [head]) == names
