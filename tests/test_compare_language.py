"""`compare` on causal language models, against Transformers' own loss and planted changes."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from pretend import Pretend, is_on_device
from pytest import approx
from scipy import stats
from tiny_language import (
    CONTEXT,
    N_TOKENS,
    NEW,
    OLD,
    adapted,
    batch_of,
    fine_tuned,
    own_loss,
    peft,
    pretrained,
    scored_rows,
    texts,
    tokenizer,
    train,
    transformers,
    untrained,
)
from torch.utils.data import DataLoader, TensorDataset

import nc_extension as nc
from nc_extension import InputError
from nc_extension.comparison.feature_map import FeatureMap, FeatureSums
from nc_extension.comparison.language import decoder, distillation
from nc_extension.comparison.language.corpus import Window, cut
from nc_extension.comparison.language.scoring import mean_and_interval
from nc_extension.comparison.language.tokens import Tokens, documents_of, tokenised
from nc_extension.comparison.language.weights import LowRank, ModelWeights, tensors_of

both_kinds = pytest.mark.parametrize("kind", ["gpt2", "llama"])
WORDS = tokenizer()


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr(distillation, "FEWEST_STEPS", 12)


def diagnosed(before, after, old=OLD, **options):
    return nc.compare(before, after, old, tokenizer=WORDS, repair=False, **options)


def assert_losses_are_their_own(result, before, after):
    old, new = scored_rows(result.samples), scored_rows(result.samples, "new")
    for name, model in (("before", before), ("after", after), ("repaired", result.repaired)):
        assert result.summary[f"old_{name}"] == approx(own_loss(model, OLD, old), abs=1e-5)
        if new:
            assert result.summary[f"new_{name}"] == approx(own_loss(model, NEW, new), abs=1e-5)


@both_kinds
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_loss_is_that_of_transformers_with_padding_on_either_side(kind, side):
    before, after = pretrained(kind), fine_tuned(kind)
    padded = WORDS(OLD, padding=True, padding_side=side, return_tensors="pt")
    result = nc.compare(before, after, padded, repair=False)

    rows = scored_rows(result.samples)
    ids, mask = padded.input_ids[rows], padded.attention_mask[rows]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    labels = ids.masked_fill((mask == 0) | (positions == 0), -100)
    for name, model in (("before", before), ("after", after)):
        own = model(input_ids=ids, attention_mask=mask, position_ids=positions, labels=labels).loss
        assert result.summary[f"old_{name}"] == approx(own.item(), abs=1e-5)
        assert result.summary[f"old_{name}_perplexity"] == approx(own.exp().item(), rel=1e-4)
    assert result.summary["old_tokens"] == (labels != -100).sum()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("gemma2", {"final_logit_softcapping": 0.5, "head_dim": 16}), ("opt", {"ffn_dim": 64})],
)
def test_what_a_model_does_around_its_head_is_kept(kind, changes):
    before = untrained(kind, initializer_range=0.3, **changes)
    after = deepcopy(before)
    for weight in after.parameters():
        weight.data *= 1.2
    assert_losses_are_their_own(diagnosed(before, after), before, after)


def test_every_form_of_data_gives_the_same_tokens():
    right, left = (
        WORDS(OLD, padding=True, padding_side=s, return_tensors="pt") for s in ("right", "left")
    )
    ids = WORDS(OLD).input_ids
    forms = [
        tuple(OLD),
        np.array(OLD),
        pd.Series(OLD),
        DataLoader(OLD, 7),
        [{"text": text, "source": 1} for text in OLD],
        ids,
        DataLoader(right.input_ids.tolist(), 12),
        pd.DataFrame({"text": OLD}),
        left,
        left.input_ids,
        right.input_ids.numpy(),
        batch_of(OLD),
        (right.input_ids, batch_of(OLD)["labels"]),
        TensorDataset(right.input_ids),
        DataLoader(TensorDataset(right.input_ids), 2),
        DataLoader([{"input_ids": row} for row in ids], 8, collate_fn=WORDS.pad),
    ]
    for form in forms:
        documents = documents_of(form, "old", WORDS, padding=0)
        assert [tokens.targets.tolist() for (tokens,) in documents] == [row[1:] for row in ids]


def test_a_closing_token_on_every_row_is_not_padding():
    def lengths(*data):
        return [len(own) for (own,) in documents_of(data, "old", None, padding=2)]

    assert lengths(torch.tensor([[5, 6, 2], [7, 8, 2]])) == [3, 3]
    padded = torch.tensor([[5, 6, 7], [7, 2, 2]])
    assert lengths(padded) == lengths(padded, padded) == [3, 1]
    assert lengths(padded, torch.tensor([[5, 6, 7], [7, 2, -100]])) == [3, 2]
    assert lengths([5, 6, 7], [7, 2], [8, 2]) == [3, 2, 2]


@pytest.mark.parametrize("opening", [None, 0])
def test_windows_score_each_token_once(opening):
    draws = torch.Generator().manual_seed(0)
    for n in range(40):
        tokens = Tokens(torch.arange(n), torch.rand(n, generator=draws) < (0.7 if n % 2 else 1))
        windows = [*cut(tokens, 4 + n % 5, opening)]
        assert [int(own) for window in windows for own in window.targets] == tokens.targets.tolist()
        assert all(len(window) <= 4 + n % 5 for window in windows)
        assert opening is None or all(window.ids[0] == opening for window in windows)


def test_a_chats_window_reaches_back_from_the_answer():
    (window,) = cut(Tokens(torch.arange(35), torch.arange(35) >= 33), 32, opening=0)
    assert window.ids.tolist() == [0, *range(4, 35)] and window.targets.tolist() == [33, 34]


def test_long_texts_are_scored_whole_with_few_logits_at_a_time(monkeypatch):
    monkeypatch.setitem(decoder.LOGIT_TOKENS, "cpu", 50)
    before, after, held = pretrained("gpt2"), fine_tuned("gpt2"), []
    after.lm_head.register_forward_hook(lambda _, __, logits: held.append(logits[..., 0].numel()))
    long = [" ".join(OLD[start::10]) for start in range(10)]
    result = diagnosed(before, after, long)
    assert max(held) == 50

    rows = [torch.tensor(WORDS(long[row]).input_ids) for row in scored_rows(result.samples)]
    windows = [
        ids[None, s : s + CONTEXT] for ids in rows for s in range(0, len(ids) - 1, CONTEXT - 1)
    ]
    total = sum(after(own, labels=own).loss.item() * (own.numel() - 1) for own in windows)
    assert result.summary["old_after"] == approx(total / sum(len(ids) - 1 for ids in rows))


def test_a_chat_is_scored_on_the_assistants_turns():
    said = ["w3 w4", "w5 w6", "w7", "w8"]
    chat = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, said, strict=True)
    ]
    (tokens,) = tokenised({"messages": chat}, "it", WORDS)
    assert tokens.ids.tolist() == WORDS(WORDS.apply_chat_template(chat, tokenize=False)).input_ids
    assert WORDS.convert_ids_to_tokens(tokens.targets) == ["w5", "w6", "</s>", "w8", "</s>"]

    rewriting = tokenizer()  # like a template that keeps the reasoning of the last turn only
    rewriting.chat_template = rewriting.chat_template.replace(
        "{{ m.content", "{{ 'w9' if loop.last }} {{ m.content"
    )
    turns = [WORDS.convert_ids_to_tokens(own.targets) for own in tokenised(chat, "it", rewriting)]
    assert turns == [["w5", "w6", "</s>"], ["w8", "</s>"]]


@both_kinds
def test_a_rescaled_last_norm_is_all_drift(kind):
    before, after = pretrained(kind), pretrained(kind)
    name = "transformer.ln_f" if kind == "gpt2" else "model.norm"
    after.get_submodule(name).weight.data *= torch.linspace(0.1, 0.6, 32)
    result = nc.compare(before, after, OLD, tokenizer=WORDS)
    summary = result.summary
    assert summary["forgetting"] > 0.3
    assert summary["forgetting_drift"] == approx(summary["forgetting"], abs=1e-3)
    assert (summary["forgetting_head"], summary["layer"]) == (0, name)
    assert summary["old_repaired"] == approx(summary["old_before"], abs=0.01)
    assert summary["is_untied"] and "are now untied" in repr(result)
    given = {weight.data_ptr() for weight in after.parameters()}
    assert given.isdisjoint(weight.data_ptr() for weight in result.repaired.parameters())
    assert_losses_are_their_own(result, before, after)


@both_kinds
def test_reinitialised_blocks_are_deep(kind):
    before, after = pretrained(kind), pretrained(kind)
    name = "transformer.h" if kind == "gpt2" else "model.layers"
    torch.manual_seed(0)
    for weight in after.get_submodule(name).parameters():
        weight.data.normal_(0, 1)
    result = diagnosed(before, after)
    summary = result.summary
    # Any features allow a guess among the 16 words, so only the rest of the loss can be deep.
    assert summary["forgetting_deep"] > 0.5 * (np.log(16) - summary["old_before"]) > 0.5
    assert summary["layer"] == f"{name}.0"
    assert summary["forgetting_head"] == 0
    layers = result.by_layer.set_index("layer")
    assert layers.forgetting["embeddings"] == 0 and layers.cka[f"{name}.0"] < 0.9
    assert layers.forgetting.iloc[-1] == approx(summary["forgetting"])


def test_a_changed_head_is_all_head():
    before = pretrained("llama")
    after = deepcopy(before)
    after.lm_head.weight = torch.nn.Parameter(before.lm_head.weight.flip(0))
    summary = diagnosed(before, after).summary
    assert summary["forgetting_head"] == approx(summary["forgetting"]) and summary["forgetting"] > 1


@both_kinds
def test_the_repair_beats_interpolation_and_changes_neither_model(kind):
    before, after = pretrained(kind).train(), fine_tuned(kind).train()
    states, random_state = (
        deepcopy([before.state_dict(), after.state_dict()]),
        torch.get_rng_state(),
    )
    result = nc.compare(before, after, OLD, NEW, tokenizer=WORDS, tolerance=10)
    assert before.training and after.training and torch.get_rng_state().equal(random_state)
    for model, state in zip((before, after), states, strict=True):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())

    summary, repairs = result.summary, result.repairs
    parts = [summary[f"forgetting_{part}"] for part in ("head", "statistics", "drift", "deep")]
    assert sum(parts) == approx(summary["forgetting"])
    (chosen,) = repairs[repairs.chosen].itertuples()
    assert chosen.kind == "distillation" and chosen.new <= 1.1 * repairs.new[0]
    assert chosen.old == repairs.old[repairs.allowed].min()
    assert result.repaired.lm_head.weight is result.repaired.get_input_embeddings().weight
    assert_losses_are_their_own(result, before.eval(), after.eval())


def test_distillation_follows_the_gradient_of_the_divergence():
    models = pretrained("gpt2"), fine_tuned("gpt2")
    teacher, layer = (
        decoder.Decoder(models[0], ModelWeights(tensors_of(models[0]))),
        "transformer.h.0.mlp.c_fc",
    )
    update = LowRank(torch.randn(2, 32) / 10, (torch.randn(128, 2) / 10).requires_grad_())
    student = decoder.Decoder(models[1], ModelWeights(tensors_of(models[1]), {layer: update}))
    (tokens,) = tokenised(OLD[0], "it", WORDS)
    taught, own = (
        m.net(tokens.ids[None, :-1]).logits[0].log_softmax(1) for m in (teacher, student)
    )
    divergence = torch.nn.functional.kl_div(own, taught, reduction="batchmean", log_target=True)
    (expected,) = torch.autograd.grad(divergence, update.up)
    with torch.no_grad(), distillation._computed_again(student):
        distillation._add_gradient(student, teacher, [Window(tokens, 0)], 1.0)
    torch.testing.assert_close(update.up.grad / distillation.STEP_TOKENS, expected)


@both_kinds
def test_an_adapter_shares_its_base_and_stays_an_adapter(kind):
    base = pretrained(kind)
    after = adapted(base)
    result = nc.compare(base, after, OLD, NEW, tokenizer=WORDS, tolerance=10)
    assert isinstance(result.repaired, peft.PeftModel) and result.summary["is_adapter"]
    assert result.summary["old_repaired"] < result.summary["old_after"]
    given = dict(after.named_parameters())
    for name, weight in result.repaired.named_parameters():
        assert (weight.data_ptr() == given[name].data_ptr()) == ("lora_" not in name)
    assert_losses_are_their_own(result, pretrained(kind), after)
    result.repaired.merge_and_unload()
    assert_losses_are_their_own(result, pretrained(kind), after)


def test_an_adapter_is_saved_whatever_its_name(tmp_path):
    after = adapted(pretrained("llama"), steps=1)
    after.add_adapter("sft", deepcopy(after.peft_config["default"]))
    after.set_adapter("sft")
    train(after.eval(), 2, 10, 0.02)
    result = nc.compare(
        pretrained("llama"), after, OLD, NEW, tokenizer=WORDS, tolerance=10, out=tmp_path
    )
    loaded = peft.PeftModel.from_pretrained(pretrained("llama"), tmp_path / "repaired")
    loss = own_loss(loaded, OLD, scored_rows(result.samples))
    assert loss == approx(result.summary["old_repaired"], abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*tie")
def test_undoing_merges_an_adapter_that_would_tie_the_head_again():
    after = adapted(
        pretrained("llama"), 8, modules_to_save=["embed_tokens"], ensure_weight_tying=True
    )
    result = nc.compare(pretrained("llama"), after, OLD, tokenizer=WORDS)
    assert result.summary["is_untied"] and not result.summary["is_adapter"]
    assert_losses_are_their_own(result, pretrained("llama"), after)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("options", "is_adapter"),
    [
        ({"modules_to_save": ["lm_head", "norm"], "use_rslora": True}, True),
        ({"use_dora": True}, False),
        ({"target_modules": ["lm_head", "q_proj"]}, False),
        ({"trainable_token_indices": [20, 21]}, False),
    ],
)
def test_other_adapters_are_merged_if_they_must_be(options, is_adapter, tmp_path):
    base = pretrained("llama")
    after = adapted(base, steps=8, **options)
    result = nc.compare(base, after, OLD, NEW, tokenizer=WORDS, tolerance=10)
    assert result.summary["repair"] != "none" and result.summary["is_adapter"] == is_adapter
    assert_losses_are_their_own(result, pretrained("llama"), after)
    assert result.summary["is_untied"] == ("lm_head" in str(options))
    result.repaired.save_pretrained(tmp_path)
    if is_adapter:
        loaded = peft.PeftModel.from_pretrained(pretrained("llama"), tmp_path)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loss = own_loss(loaded, OLD, scored_rows(result.samples))
    assert loss == approx(result.summary["old_repaired"], abs=1e-5)


def test_two_adapters_over_one_base_are_compared():
    before, after = adapted(pretrained("llama"), steps=2), adapted(pretrained("llama"), r=2)
    result = nc.compare(before, after, OLD, NEW, tokenizer=WORDS, tolerance=10)
    assert result.by_layer.forgetting.iloc[-1] == approx(result.summary["forgetting"], abs=1e-5)
    assert_losses_are_their_own(result, before, after)


@pytest.mark.parametrize("n_tokens", [N_TOKENS + 2, N_TOKENS - 2])
def test_a_resized_vocabulary_is_handled(n_tokens):
    before, after, words = pretrained("llama"), fine_tuned("llama"), tokenizer()
    after.resize_token_embeddings(n_tokens, mean_resizing=False)
    words.add_tokens(["added"])
    is_wider = n_tokens > N_TOKENS
    new = [
        f"{text} added" if is_wider else text.replace("w23", "").replace("w22", "") for text in NEW
    ]
    result = nc.compare(before, after, OLD, new, tokenizer=words, tolerance=10)
    summary, rows = result.summary, scored_rows(result.samples, "new")
    assert summary["old_before"] == approx(own_loss(before, OLD, scored_rows(result.samples)))
    assert summary["old_repaired"] < summary["old_after"]
    assert summary["new_repaired"] == approx(own_loss(result.repaired, new, rows, words))
    assert ("were added" in summary.get("why_no_new_before", "")) == is_wider


def test_models_run_in_their_own_precision():
    before, after = pretrained("llama"), fine_tuned("llama").bfloat16()
    result = nc.compare(before, after, OLD, NEW, tokenizer=WORDS, tolerance=10)
    assert result.repaired.dtype == torch.bfloat16 and result.summary["repair"] != "none"
    loss = own_loss(result.repaired, OLD, scored_rows(result.samples))
    assert result.summary["old_repaired"] == approx(loss, abs=2e-3)


@pytest.mark.filterwarnings("ignore:Attempting to save")
def test_a_device_map_that_offloads_gives_the_same_result(tmp_path):
    models, placed = (pretrained("llama"), fine_tuned("llama")), []
    parts = ("embed_tokens", "layers.0", "norm", "rotary_emb")
    places = {f"model.{name}": "cpu" for name in parts} | {
        "lm_head": "cpu",
        "model.layers.1": "disk",
    }
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
        options = {"device_map": places, "offload_folder": tmp_path / f"{name}-offloaded"}
        placed.append(type(model).from_pretrained(tmp_path / name, **options))
    assert placed[1].model.layers[1].mlp.up_proj.weight.is_meta
    plainly, result = (nc.compare(*own, OLD, NEW, tokenizer=WORDS) for own in (models, placed))
    pd.testing.assert_frame_equal(result.repairs, plainly.repairs)
    result.repaired.save_pretrained(tmp_path / "repaired")
    loaded = type(models[0]).from_pretrained(tmp_path / "repaired")
    torch.testing.assert_close(loaded.state_dict(), plainly.repaired.state_dict())


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_pretend_device_gives_the_same_result(is_adapter, monkeypatch):
    monkeypatch.setattr(distillation, "MOST_STEPS", 2)
    models = pretrained("gpt2"), adapted(pretrained("gpt2")) if is_adapter else fine_tuned("gpt2")
    on_cpu = nc.compare(*models, OLD, NEW, tokenizer=WORDS)
    with Pretend():
        result = nc.compare(*(model.cuda() for model in models), OLD, NEW, tokenizer=WORDS)
        assert all(map(is_on_device, result.repaired.parameters()))
    assert "distillation" in set(result.repairs.kind) and str(result) == str(on_cpu)


def test_each_data_set_has_a_row_and_the_worst_passages_are_text():
    old = {"lost": OLD, "text": texts(2, seed=5)}
    result = diagnosed(pretrained("gpt2"), fine_tuned("gpt2"), old)
    rows = result.by_class.set_index("class")
    assert [*rows.index] == ["lost", "text"] and rows.high.text < 0 < rows.low.lost
    assert np.average(rows.after, weights=rows.tokens) == approx(result.summary["old_after"])
    worst = result.lost.iloc[0]
    scored = result.samples.dropna().eval("rise = (after - before) * tokens").sort_values("rise")
    assert worst.passage == OLD[worst.row] == OLD[scored.row.iloc[-1]]


def test_the_interval_is_over_documents_and_copies_count_once():
    values = np.random.default_rng(0).normal(size=12)
    documents = pd.DataFrame({"mark": range(12), "tokens": 5, "summed": 5 * values})
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    for table in (documents, pd.concat([documents] * 3, ignore_index=True)):
        assert mean_and_interval(table, table.summed) == approx((values.mean(), *expected))


def test_the_map_from_sums_is_the_map_from_rows():
    torch.manual_seed(0)
    x = torch.randn(60, 12) + 3
    y = x @ torch.randn(12, 12) + 2 * torch.randn(60, 12)
    sums = FeatureSums(), FeatureSums()
    for place, rows in ((0, slice(15)), (0, slice(15, 40)), (1, slice(40, 60))):
        sums[place].add(x[rows], y[rows])
    expected = FeatureMap.fit((x[:40], y[:40]), (x[40:], y[40:]))
    torch.testing.assert_close(FeatureMap.from_sums(*sums, with_offset=True)(x), expected(x))


@pytest.mark.parametrize(
    ("old", "options", "message"),
    [
        (OLD, {}, "holds text; give the models' tokenizer"),
        (OLD[:9] * 3, {"tokenizer": WORDS}, "9 different documents"),
        ([], {}, "0 different documents"),
        ("old.txt", {}, "old is a str"),
        (torch.rand(20, 5), {}, "not a row of whole numbers"),
        (torch.arange(100).view(20, 5), {}, "has the token 99, but before has only 30"),
        ((torch.ones(20, 5).long(), torch.zeros(20, 5).long()), {}, "not shifted"),
        ([[{"role": "user", "content": "w3"}]], {"tokenizer": WORDS}, "role assistant"),
        ([{"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}], {}, "pack several"),
        (["\ud83d"], {"tokenizer": WORDS}, "half of a character"),
        (OLD, {"tokenizer": WORDS, "window": 33}, "the models read 32"),
        (OLD, {"head": "lm_head"}, "head has no meaning"),
    ],
)
def test_bad_data_is_refused(old, options, message):
    with pytest.raises(InputError, match=message):
        nc.compare(pretrained("gpt2"), fine_tuned("gpt2"), old, **options)


def test_bad_models_are_refused(tmp_path):
    before, broken = pretrained("gpt2"), pretrained("gpt2")
    broken.transformer.ln_f.bias.data[0] = torch.nan
    for after, message in (
        (broken, "outputs of after are NaN"),
        (untrained("gpt2", num_hidden_layers=1), "different architectures"),
        (torch.nn.Linear(2, 2), "only before is a language model"),
    ):
        with pytest.raises(InputError, match=message):
            diagnosed(before, after)
    broken.generation_config.temperature = 0.6
    with pytest.raises(InputError, match="generation_config of after can't be saved"):
        diagnosed(before, broken, out=tmp_path)
    encoder = untrained("bert", initializer_range=0.2)
    with pytest.raises(InputError, match="sees the tokens that it predicts"):
        diagnosed(encoder, encoder)
    with pytest.raises(InputError, match="has changed the weights of before"):
        diagnosed(before, adapted(before, steps=1, bias="all"))


def test_attach_and_the_callback_point_to_compare(tmp_path):
    from nc_extension.integrations.transformers import ForgettingCallback

    model, tasks = (
        pretrained("gpt2"),
        [[{"input_ids": r} for r in WORDS(own).input_ids] for own in (OLD, NEW)],
    )
    collate = transformers.DataCollatorForLanguageModeling(WORDS, mlm=False)
    ids = batch_of(OLD)["input_ids"]
    for data in (
        [DataLoader(task, 8, collate_fn=collate) for task in tasks],
        [TensorDataset(ids, ids)] * 2,
        (ids, ids, torch.arange(60) // 30),
    ):
        with pytest.raises(InputError, match=r"each token had a label.*nc\.compare"):
            nc.attach(model, "lm_head", train=data, test=data, run_dir=tmp_path / "run")
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    callbacks = [ForgettingCallback(tasks, tasks, tmp_path / "run")]
    with pytest.raises(InputError, match="nc-extension compare"):
        transformers.Trainer(model, arguments, collate, tasks[0], callbacks=callbacks).train()
