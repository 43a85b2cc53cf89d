"""The callback in a real Trainer, on tiny models whose output changes if padding is not masked."""

import itertools
from pathlib import Path

import pytest
import torch
from helpers import config, metrics, summary
from pytest import approx
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

from nc_extension import InputError, load_runs
from nc_extension.report.runs.study import Study

transformers = pytest.importorskip("transformers", reason="needs the extra `transformers`")
from nc_extension.integrations.transformers import ForgettingCallback  # noqa: E402

pytestmark = pytest.mark.usefixtures("no_pictures")
SHARED = {"vocab_size": 30, "num_labels": 4, "pad_token_id": 0, "initializer_range": 0.2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "bert": lambda: transformers.BertConfig(**SHARED, **LAYERS, intermediate_size=32),
    "roberta": lambda: transformers.RobertaConfig(**SHARED, **LAYERS, intermediate_size=32),
    "gpt2": lambda: transformers.GPT2Config(**SHARED, **LAYERS, bos_token_id=1, eos_token_id=1),
}


def intents(seed):
    """Two tasks of two classes. A sentence has 2 to 20 words, and a column that is not used."""
    rng, tasks = torch.Generator().manual_seed(seed), [[], []]
    for label in torch.arange(4).repeat(30).tolist():
        length = int(torch.randint(2, 21, (), generator=rng))
        words = 2 + 5 * label + torch.randint(12, (length,), generator=rng)
        tasks[label // 2].append({"input_ids": words.tolist(), "label": label, "text": "unused"})
    return tasks


def collate(items):
    assert "text" not in items[0]
    ids = pad_sequence([torch.tensor(item["input_ids"]) for item in items], batch_first=True)
    labels = torch.tensor([item["label"] for item in items])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


TRAIN, TEST = intents(0), intents(1)


QUIET = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
REPLAY = TRAIN[0][:6]


def model_of(kind="bert", seed=0):
    transformers.set_seed(seed)
    return transformers.AutoModelForSequenceClassification.from_config(CONFIGS[kind]())


def trainer_of(model, data, callbacks, optimizer=None, **changes):
    given = QUIET | {"learning_rate": 0.01, "max_steps": 2} | changes
    return transformers.Trainer(
        model,
        transformers.TrainingArguments("out", **given),
        data_collator=collate,
        train_dataset=data,
        callbacks=callbacks,
        optimizers=(optimizer, None),
    )


def learn(kind, callbacks, model=None, tasks=(0, 1), max_steps=20):
    model = model or model_of(kind)
    for task in tasks:
        trainer = trainer_of(model, TRAIN[task] + task * REPLAY, callbacks, max_steps=max_steps)
        trainer.train()
    return trainer


def trainers_accuracy(trainer, test=TEST):
    outputs = [trainer.predict(data) for data in test]
    return approx([100 * (own.predictions.argmax(1) == own.label_ids).mean() for own in outputs])


def same_weights(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_head_has_the_trainers_own_accuracy(kind, tmp_path, capsys):
    trainer = learn(kind, [ForgettingCallback(TRAIN, TEST, "run", nc_every=10)])
    assert capsys.readouterr().err == ""
    results = summary(tmp_path / "run")
    assert results["status"] == "complete" and "nc3_cos" not in results["undefined"]
    assert results["accuracy"]["head"][-1] == trainers_accuracy(trainer)
    rows = metrics(tmp_path / "run")
    assert rows.step.unique().tolist() == [10, 20, 30, 40]
    assert rows[rows.metric == "cov_rank_observed"].value.iloc[-1] == 2  # three of each old class


def test_padding_matters_and_training_is_the_same_without_the_callback():
    model = learn("bert", [ForgettingCallback(TRAIN, TEST, "run", nc_every=7)]).model.eval()
    torch.testing.assert_close(
        model.state_dict(), learn("bert", []).model.state_dict(), rtol=0, atol=0
    )
    batch = collate([{"input_ids": item["input_ids"], "label": 0} for item in TEST[0]])
    masked, unmasked = model(**batch).logits, model(batch["input_ids"]).logits
    assert (masked.argmax(1) != unmasked.argmax(1)).sum() >= 3


def test_a_second_script_continues_the_run_whatever_seed_it_has_set():
    model, first = model_of(seed=3), ForgettingCallback(TRAIN, TEST, "run", corrected_head=True)
    learn("bert", [first], model, tasks=[0], max_steps=4)
    first.close()
    transformers.set_seed(5)
    second = ForgettingCallback(TRAIN, TEST, "run", corrected_head=True, start_task=1)
    learn("bert", [second], model, tasks=[1], max_steps=6)

    model, whole = model_of(seed=3), ForgettingCallback(TRAIN, TEST, "whole", corrected_head=True)
    for task, steps in enumerate((4, 6)):
        learn("bert", [whole], model, tasks=[task], max_steps=steps)
    assert second.results["accuracy"] == whole.results["accuracy"]
    settings = config(Path("run"))["settings"]
    assert (settings["seed"], settings["tags"]["max_steps"]) == (3, [4, 6])


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return itertools.cycle(self.items)


def as_domains(tasks):
    return [[item | {"label": item["label"] % 2} for item in task] for task in tasks]


STAGES = {
    "a warm-up": lambda train: [train[0], train[0], train[1][:9], train[1] + train[0][:6]],
    "replay last": lambda train: [train[0][:], train[1][:], train[0][:6]],
}


@pytest.mark.parametrize(
    ("stages", "scenario"), [("a warm-up", "cil"), ("a warm-up", "dil"), ("replay last", "cil")]
)
def test_a_task_may_take_several_calls_of_train(stages, scenario):
    train, test = (as_domains(own) if scenario == "dil" else own for own in (TRAIN, TEST))
    model, stages, ends = model_of(), STAGES[stages](train), []
    options = {"scenario": scenario, "nc_every": 3, "corrected_head": True}
    callback = ForgettingCallback(train, test, "run", **options)
    for data in stages:
        trainer = trainer_of(model, data, [callback], max_steps=5)
        trainer.train()
        ends.append(trainers_accuracy(trainer, test))
    results, rows = summary(Path("run")), metrics(Path("run"))
    first_end = len(stages) - 3
    assert results["accuracy"]["head"] == [approx(ends[first_end].expected[:1]), ends[-1]]
    assert rows[rows.metric == "probe_converged"].step.tolist() == [
        5 * first_end + 5,
        5 * len(stages),
    ]
    assert 3 in rows.step.tolist() and not rows.duplicated(["step", "metric", "task"]).any()
    assert "corrected_accuracy" not in results["undefined"]
    run = load_runs("run").iloc[0]
    assert (run.status, run.cov_rank_observed) == ("complete", 2)  # three of each old class


def test_a_stream_shows_its_task_but_is_not_read_as_the_buffer():
    model, callback = model_of(), ForgettingCallback(TRAIN, TEST, "run")
    for data in (TRAIN[0], TRAIN[0], REPLAY + TRAIN[1]):
        trainer = trainer_of(model, Stream(data), [callback])
        trainer.train()
    results = summary(Path("run"))
    assert results["accuracy"]["head"][-1] == trainers_accuracy(trainer)
    assert (results["status"], "unknown" in results["undefined"]["mean_gap"]) == ("complete", True)


def test_data_that_do_not_show_their_task_allow_one_call_for_each():
    train, model = as_domains(TRAIN), model_of()
    callback = ForgettingCallback(train, as_domains(TEST), "run", scenario="dil")
    for task, status in ((0, "running"), (1, "complete"), (1, "failed")):
        augmented = [item | {"input_ids": [1, *item["input_ids"]]} for item in train[task]]
        trainer_of(model, augmented, [callback]).train()
        assert summary(Path("run"))["status"] == status
    assert "more often than there are tasks" in summary(Path("run"))["error"]


def test_a_wrong_first_task_is_refused_and_a_complete_run_is_not_started_again():
    model, callback = model_of(), ForgettingCallback(TRAIN, TEST, "run")
    with pytest.raises(InputError, match="task 1 is being trained, but task 0 comes next"):
        trainer_of(model, TRAIN[1], [callback]).train()
    learn("bert", [callback], model, max_steps=2)
    finished = summary(Path("run"))
    learn("bert", [callback], model_of(seed=1), max_steps=2)
    assert summary(Path("run")) == finished and finished["status"] == "complete"


def test_other_epochs_are_another_method_and_another_seed_is_not():
    train, test = ([task[:8] for task in split] for split in (TRAIN, TEST))
    for number, (seed, epochs) in enumerate([(0, (1, 1)), (1, (1, 1)), (2, (1, 5))]):
        model, callback = model_of(seed=seed), ForgettingCallback(train, test, f"runs/{number}")
        for data, own in zip(train, epochs, strict=True):
            trainer_of(model, data, [callback], max_steps=-1, num_train_epochs=own).train()
    groups = Study.load(Path("runs")).groups
    assert sorted([trial.seed for trial in group.trials] for group in groups) == [[0, 1], [2]]


def settings_with(folder, model, optimizer=None, **changes):
    """Return what a run records as its first Trainer begins."""

    class Stop(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            raise StopIteration

    callback = ForgettingCallback(TRAIN, TEST, folder)
    with pytest.raises(StopIteration):
        trainer_of(model, TRAIN[0], [callback, Stop()], optimizer, **changes).train()
    callback.close(KeyboardInterrupt())
    return config(Path(folder))["settings"]


def test_every_hyperparameter_of_training_is_recorded_and_nothing_else():
    changes = [
        {},
        {"weight_decay": 0.1},
        {"per_device_train_batch_size": 4},
        {"lr_scheduler_type": "cosine"},
        {"adam_beta2": 0.9},
    ]
    tags = [settings_with(f"run{i}", model_of(), **own)["tags"] for i, own in enumerate(changes)]
    model = model_of()
    tags.append(settings_with("sgd", model, torch.optim.SGD(model.parameters(), lr=0.3))["tags"])
    model.bert.requires_grad_(False)
    tags.append(settings_with("frozen", model)["tags"])
    assert len(set(map(str, tags))) == len(tags)
    assert settings_with("same", model_of(), run_name="a", logging_steps=1)["tags"] == tags[0]


def test_the_seed_follows_both_the_script_and_the_trainer():
    pairs = [(7, 7), (0, 8), (1, 8)]
    seeds = [settings_with(f"run{a}", model_of(seed=a), seed=b)["seed"] for a, b in pairs]
    assert seeds == [7, 8, 100_008]
    unseeded = transformers.AutoModelForSequenceClassification.from_config(CONFIGS["bert"]())
    assert settings_with("left over", unseeded)["seed"] is None  # not the last Trainer's 8


class Averaging(torch.optim.SGD):
    """Like a schedule-free optimiser, it evaluates other weights, and its way back is not exact."""

    is_training = True

    def eval(self):
        self._turn(False, -0.7)

    def train(self):
        self._turn(True, 1 / -0.7)

    def _turn(self, is_training, factor):
        if self.is_training != is_training:
            self.is_training = is_training
            self.param_groups[0]["params"][-2].data.mul_(factor)  # the head's weight


def test_an_optimisers_evaluation_weights_are_measured_and_training_is_the_same():
    models = model_of(), model_of()
    callback = ForgettingCallback(TRAIN, TEST, "run", nc_every=2)
    for model, callbacks in zip(models, ([], [callback]), strict=True):
        optimizer = Averaging(model.parameters(), lr=0.3)
        for data in TRAIN:
            trainer = trainer_of(model, data, callbacks, optimizer, max_steps=9)
            trainer.train()
    assert same_weights(*models)
    assert callback.results["accuracy"]["head"][-1] == trainers_accuracy(trainer)
    rows = metrics(Path("run"))
    assert (rows[(rows.metric == "nc3_cos") & rows.step.isin([8, 9])].value < 0).all()


@pytest.mark.parametrize("nc_every", [0, 1])
def test_training_outlives_an_error_in_measuring(nc_every, monkeypatch):
    def fail(*_):
        raise OSError("no room")

    monkeypatch.setattr("nc_extension.monitor.recorder.Recorder._log", fail)
    model = model_of()
    callback = ForgettingCallback(TRAIN, TEST, "run", nc_every=nc_every)
    learn("bert", [callback], model, max_steps=2)
    assert same_weights(model, learn("bert", [], max_steps=2).model)
    assert "no room" in summary(Path("run"))["error"]


def test_without_torch_distributed_only_the_first_process_measures(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "is_world_process_zero", lambda _: False)
    learn("bert", [ForgettingCallback(TRAIN, TEST, "run")], max_steps=1)
    assert not Path("run").exists()
