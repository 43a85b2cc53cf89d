"""A model that breaks an assumption of the metrics gets its own accuracy, or a stated reason."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import summary
from loops import LABELS, MEANS, TEST, TRAIN, accuracy, datasets, fitted, measured, net, no_probe
from pytest import approx
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler

from nc_extension import InputError, analyze, attach, metrics
from nc_extension.monitor.heads import head_weights

pytestmark = pytest.mark.usefixtures("no_pictures")


class Applying(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


@pytest.mark.parametrize(
    "middle",
    [(), (nn.BatchNorm1d(8), nn.Dropout()), (nn.LayerNorm(8),)],
    ids=["plain", "batch norm and dropout", "layer norm"],
)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
def test_an_ordinary_loop_gets_no_warning(middle, precision, capsys):
    model = net(*copy.deepcopy(middle)).to(precision)
    found = measured(model, transform=lambda x: x.to(precision))
    assert found["probe_accuracy", None] > 70 and found["nc3_cos", None] > 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm1d(8, track_running_stats=False), Applying(lambda x: x - x.mean(0))],
    ids=["batch norm", "own centring"],
)
def test_output_that_depends_on_the_batch(layer, tmp_path, capsys, cli):
    model, test = net(layer), [DataLoader(own, 13) for own in datasets(TEST)]
    test[0] = DataLoader(test[0].dataset, 13, drop_last=True)
    test[1] = DataLoader(
        test[1].dataset, 10, sampler=RandomSampler(range(40), generator=torch.Generator())
    )
    test[2] = DataLoader(test[2].dataset, 8)
    found = measured(model, datasets(TRAIN), test, run_dir="run", corrected_head=True)
    assert capsys.readouterr().err.count("depends on the other samples in its batch") == 1
    own = [accuracy(model, loader) for loader in test]
    assert [found["head_accuracy", task] for task in range(3)] == approx(own)
    for name in ("probe_accuracy", "nc1_ratio", "corrected_accuracy", "cka"):
        assert "other samples in the batch" in found[name, None].reason
    assert summary(tmp_path / "run")["forgetting_features"] is None
    assert cli("report", "run").status == 0
    assert "in the batch" in measured(model)["head_accuracy", None].reason  # arrays have no batches


def test_logits_that_depend_on_the_batch_leave_the_features_usable():
    plain = net()
    model = nn.Sequential(*plain, Applying(lambda logits: logits - logits.mean(0)))
    test = [DataLoader(own, 15) for own in datasets(TEST)]
    found = measured(model, test=test, head="2")
    assert found["head_accuracy", 2] == approx(accuracy(model, test[2]))
    assert found["probe_accuracy", None] == measured(plain)["probe_accuracy", None]


@pytest.mark.parametrize("form", [lambda data: data, datasets], ids=["arrays", "datasets"])
def test_a_batch_that_votes_on_its_task(form):
    """L2P does this. The samples of any one task vote alike, so the check must mix tasks."""

    def vote(x):
        return x + torch.cdist(x, MEANS).argmin(1).div(2, rounding_mode="floor").mode().values

    train = MEANS[LABELS], *TRAIN[1:]
    found = measured(nn.Sequential(Applying(vote), *net()), form(train))
    assert "other samples in the batch" in found["probe_accuracy", None].reason


def padded_transformer():
    def forward(x, embed, encoder, head):
        tokens = encoder(embed(x[..., None]), src_key_padding_mask=torch.arange(5).expand_as(x) > 3)
        return head(tokens[:, 0])

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return Applying(forward, nn.Linear(1, 8), nn.TransformerEncoder(layer, 1), nn.Linear(8, 6))


def with_sparse_buffer():
    model = net()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    return model


def heads_in_a_list():
    def forward(x, body, heads):
        return torch.cat([head(body(x)) for head in heads], 1)

    body = nn.Sequential(nn.Linear(5, 6), nn.Tanh())  # as wide as the logits
    return Applying(forward, body, nn.ModuleList(nn.Linear(6, 2) for _ in range(3)))


def masking(value):
    return Applying(lambda logits: logits.index_fill(1, torch.tensor([6]), value))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "build",
    [
        padded_transformer,
        with_sparse_buffer,
        heads_in_a_list,
        lambda: nn.Sequential(Applying(lambda x: x.sub_(0.5).unsqueeze_(1)[:, 0]), *net()),
        lambda: net(
            head=nn.Sequential(nn.Unflatten(1, (8, 1, 1)), nn.Conv2d(8, 6, 1), nn.Flatten())
        ),
        lambda: net(head=nn.Sequential(nn.Linear(8, 7), masking(-100))),
    ],
    ids=["transformer", "sparse", "list of heads", "in place", "convolution", "masked"],
)
def test_unusual_models_get_their_own_accuracy_and_no_warning(build, capsys):
    torch.manual_seed(0)
    model = build()
    found = measured(model, readouts="ncm")
    assert found["head_accuracy", None] == approx(accuracy(model, [(TEST[0].clone(), LABELS)]))
    assert not math.isnan(found["nc3_cos", None]) and found["cka", None] == approx(1)
    assert [line for line in capsys.readouterr().err.splitlines() if "guessing" not in line] == []


def test_a_model_that_stays_random_in_eval_mode(capsys):
    found = measured(net(Applying(lambda x: F.dropout(x, 0.2))))
    (line,) = capsys.readouterr().err.splitlines()
    assert "one random draw" in line
    assert "each time" in found["cka", None].reason and found["head_accuracy", None] > 50


@pytest.mark.parametrize("mask", [-torch.inf, -1e9])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda logits: logits - logits.mean(0), "other samples in its batch"),
        (lambda logits: F.dropout(logits, 0.2), "one random draw"),
    ],
    ids=["batch", "random"],
)
@pytest.mark.usefixtures(no_probe.__name__)
def test_a_masked_logit_hides_no_fault(mask, fault, said, capsys):
    model = nn.Sequential(*net(head=nn.Linear(8, 7)), Applying(fault), masking(mask))
    measured(model, head="2")
    assert said in capsys.readouterr().err


@pytest.mark.usefixtures(no_probe.__name__)
def test_a_mask_that_depends_on_the_batch_is_a_fault(capsys):
    """Such a model learns the task from the batch, so its accuracy depends on the batching."""

    def vote(logits):
        task = logits.argmax(1).div(2, rounding_mode="floor").mode().values
        return logits.masked_fill(torch.arange(6) // 2 != task, -torch.inf)

    found = measured(nn.Sequential(*net(), Applying(vote)), head="2")
    assert "other samples in the batch" in found["head_accuracy", None].reason


@pytest.mark.parametrize(("size", "is_noticed"), [(0.002, False), (0.05, True)])
@pytest.mark.parametrize("place", [2, 3], ids=["features", "logits"])
@pytest.mark.usefixtures(no_probe.__name__)
def test_a_difference_counts_from_one_percent_of_the_spread(place, size, is_noticed, capsys):
    model = net()
    model.insert(place, Applying(lambda x: x + size * x.std() * torch.randn_like(x)))
    measured(model, head=model[3 if place == 2 else 2])
    assert ("one random draw" in capsys.readouterr().err) == is_noticed


@pytest.mark.parametrize("head", ["2", None])
@pytest.mark.usefixtures(no_probe.__name__)
def test_a_head_that_is_too_narrow_gets_only_the_refusal(head, capsys):
    with pytest.raises(InputError, match="gives 4 logits after task 2"):
        measured(nn.Sequential(*net()[:2], nn.Linear(8, 4)), head=head)
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures(no_probe.__name__)
def test_warnings_are_stored_once_and_survive_resuming(tmp_path, capsys):
    def log(values):
        raise ConnectionError

    noisy = net(Applying(lambda x: F.dropout(x, 0.2)))
    options = {"buffer_size": 100, "on_metrics": log}
    with attach(noisy, None, TRAIN, TEST, "run", **options) as monitor:
        monitor.end_task()
        monitor.end_task(())
    (random,) = summary(tmp_path / "run")["warnings"]
    assert "one random draw" in random and random in capsys.readouterr().err.splitlines()
    with attach(net(), None, TRAIN, TEST, "run", start_task=2, **options) as monitor:
        monitor.end_task(TRAIN[0][:3] + 1)
    first, second = summary(tmp_path / "run")["warnings"]
    assert first == random and "inputs that train lacks" in second


@pytest.mark.usefixtures(no_probe.__name__)
def test_a_warning_about_the_data_is_stored_too(tmp_path):
    labels = LABELS.index_fill(0, torch.tensor([5]), -100)
    measured(train=(TRAIN[0], labels, TRAIN[2]), run_dir="run")
    assert "1 of 120" in summary(tmp_path / "run")["warnings"][0]


def test_a_head_that_also_runs_on_something_else(capsys):
    plain = net()

    def with_prototypes(x, body, head):
        logits = head(body(x))
        head(body(x.flip(1))), head(body(MEANS))
        return logits

    model = Applying(with_prototypes, plain[:2], plain[2])
    assert measured(model, head=plain[2]) == approx(measured(plain), nan_ok=True)
    assert capsys.readouterr().err == ""


def test_a_head_that_averages_two_views(capsys):
    plain = net()
    model = Applying(lambda x, f, head: head(f(x)) + head(f(0.5 * x + 1)), plain[:2], plain[2])
    found = measured(model, head=plain[2])
    assert "several inputs in one forward pass" in capsys.readouterr().err
    assert found["head_accuracy", None] == approx(accuracy(model, [TEST[:2]]))
    assert "several inputs" in found["probe_accuracy", None].reason


class Lora(nn.Linear):
    def __init__(self, n_labels=6):
        super().__init__(8, n_labels)
        self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(n_labels, 2))

    def forward(self, x):
        return super().forward(x) + F.dropout(x, 0.1, self.training) @ self.down.T @ self.up.T


def test_nc3_is_of_the_map_that_a_lora_head_applies(capsys):
    model = net(head=Lora())
    head, features = model[2], model[:2](TRAIN[0]).detach()
    applied = (head.weight + head.up @ head.down).detach()
    found = measured(model, buffer=range(80), head="2")
    for name in ("nc3_cos", "nc3_distance"):
        function = getattr(metrics, name)
        assert found[name, None] == approx(function(features, LABELS, applied), rel=1e-4)
        assert found[name, None] != approx(function(features, LABELS, head.weight), rel=0.01)
    assert capsys.readouterr().err == ""


def test_two_classes_do_not_make_any_weights_fit():
    """The base weight ranks the two classes as the model does, and is still not its map."""
    torch.manual_seed(0)
    head, x = nn.Linear(8, 2), torch.randn(30, 8)
    with torch.no_grad():
        scores = head(x)
        stretched = scores * (1 + x[:, :1].abs())
        assert math.isnan(head_weights([head], x, stretched).weight)
        for logits in (scores / 3, scores / x.norm(dim=1, keepdim=True)):
            assert torch.equal(head_weights([head], x, logits).weight, head.weight)


def test_a_head_that_is_not_linear_is_named(capsys):
    model = net(head=nn.Sequential(nn.Linear(8, 7), nn.ReLU(), nn.Linear(7, 6)))
    assert "not a linear" in measured(model, head="2")["nc3_cos", None].reason
    assert "weights of the head '2' do not give" in capsys.readouterr().err
    assert measured(model) == approx(measured(model, head="2.2"), nan_ok=True)


def test_the_head_is_found_beside_an_auxiliary_one():
    plain = net()

    def forward(x, body, head, auxiliary):
        return {"logits": head(body(x)), "aux": auxiliary(body(x)[:, :3])}

    auxiliary = nn.Sequential(
        nn.Linear(3, 9), *(nn.Linear(9, 9) for _ in range(9)), nn.Linear(9, 6)
    )
    model = Applying(forward, plain[:2], plain[2], auxiliary)
    assert measured(model) == approx(measured(plain, head="2"), nan_ok=True)
    with pytest.raises(InputError, match="can't find the model's head"):
        measured(Applying(lambda x: -torch.cdist(x, MEANS)))


def test_the_users_own_accuracy_is_recorded_and_compared(capsys):
    model = net()
    test = [[own.tensors] for own in datasets(TEST)]
    first = accuracy(Applying(lambda x, m: m(x)[:, :2], model), test[0])
    with attach(model, "2", TRAIN, TEST, "run", buffer_size=0) as monitor:
        for wrong, cause in (([first / 100], "in percent"), ([1, 2], "each of the 1 tasks")):
            with pytest.raises(InputError, match=cause):
                monitor.end_task(accuracy=wrong)
        assert monitor.end_task(accuracy=[first])["nc4_agreement", None] > 0
        assert capsys.readouterr().err == ""
        found = monitor.end_task(accuracy=[12.5, 25])
    assert "Your own evaluation gives a different accuracy" in capsys.readouterr().err
    assert (found["head_pooled_accuracy", None], found["shallow_forgetting", 0]) == (
        18.75,
        first - 12.5,
    )
    assert "own evaluation" in found["nc4_agreement", None].reason and found["nc1_ratio", None] > 0


def test_features_that_grow_leave_only_the_learned_readouts_undefined():
    first, wider = net(), fitted(nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 6)))
    with attach(first, "2", TRAIN, TEST, "run", corrected_head=True, readouts="ncm") as monitor:
        monitor.end_task()
        monitor.replace_model(wider)
        found = monitor.end_task()
    for name in ("corrected_accuracy", "ncm_accuracy"):
        assert "number of features has changed" in found[name, None].reason
    assert 0.5 < found["cka", None] < 1 and found["probe_accuracy", None] > 70


def low_rank(seed, rank=3, n_classes=10, d=64):
    rng = torch.Generator().manual_seed(seed)
    labels = torch.arange(n_classes).repeat_interleave(30)
    points = torch.randn(n_classes, rank, generator=rng)[labels]
    points = points + 0.5 * torch.randn(len(labels), rank, generator=rng)
    return points @ torch.randn(rank, d, generator=rng) + 2 * torch.rand(d, generator=rng), labels


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("seed", range(5))
def test_rounding_to_half_precision_is_no_rank(half, seed):
    exact, labels = low_rank(seed)
    for features in (exact.to(half), exact.to(half).float().numpy()):
        assert metrics.means_rank(features, labels) == metrics.cov_rank(features[:30]) == 3
        assert metrics.nc1_papyan(features, labels) == approx(
            metrics.nc1_papyan(exact, labels), rel=0.02
        )
        found = analyze(train_features=features, train_labels=labels)
        names = ("means_rank", "means_rank_global", "cov_rank_population")
        assert [found[name, None] for name in names] == [3] * 3


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_hides_no_real_direction(half):
    rng, labels = torch.Generator().manual_seed(0), torch.arange(100).repeat(3)
    means = 0.1 * torch.randn(100, 512, generator=rng) + 1  # far from the origin, as after a ReLU
    assert metrics.means_rank(means[labels].to(half), labels) == 99


def test_the_type_or_a_key_tells_the_precision_where_the_values_cannot(tmp_path):
    exact, labels = low_rank(0)
    features = (exact / 4 + 48).bfloat16()  # on one even grid
    torch.save({"train_features": features, "train_labels": labels}, "saved.pt")
    widened = {"train_features": features.float(), "train_labels": labels}
    assert analyze(**widened)["means_rank", None] == 9
    assert analyze("saved.pt")["means_rank", None] <= 3
    assert analyze(**widened, feature_precision="bfloat16")["means_rank", None] <= 3
    with pytest.raises(InputError, match="feature_precision is 'int8'"):
        analyze(**widened, feature_precision="int8")


def test_the_precision_is_the_one_that_the_features_were_computed_in():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 32))
    scale = torch.rand(32) + 0.5  # applied in float32, so that the values show nothing

    def build(precision):
        inner = copy.deepcopy(body).to(precision)
        return nn.Sequential(
            Applying(lambda x, f: scale * f(x.to(precision)), inner), nn.Linear(32, 6)
        )

    exact = measured(build(torch.float32), buffer=range(80))
    found = measured(build(torch.bfloat16), buffer=range(80), run_dir="run", save_features="final")
    assert np.load("run/features.npz")["feature_precision"] == "bfloat16"
    for values in (found, analyze("run/features.npz")):
        assert values["means_rank", None] == values["cov_rank_observed", None] == 2
        assert values["nc1_papyan", None] == approx(exact["nc1_papyan", None], rel=0.02)
