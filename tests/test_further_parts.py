"""A part of an item beside its input and label reaches the model, is of no use, or is refused."""

import warnings

import numpy as np
import pytest
import torch
from loops import LABELS, TASKS, TEST, TRAIN, measured, net
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nc_extension import InputError, attach
from nc_extension.inputs.tasks import stream_of

pytestmark = pytest.mark.usefixtures("no_pictures")
LENGTHS = 1 + torch.arange(120) % 2
MASK = torch.arange(5) < LENGTHS[:, None]
IDS = torch.where(MASK, LABELS[:, None], 5 - LABELS[:, None])  # the padding is another class's word


class Counter(nn.Module):
    """Predicts the most frequent word, so it is right only if it skips the padding."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 6, bias=False)
        nn.init.eye_(self.head.weight)

    def forward(self, ids, mask=None):
        words = nn.functional.one_hot(ids.long(), 6).float()
        return self.head((words if mask is None else words * mask[..., None]).sum(1))


class WithLengths(Counter):
    def forward(self, ids, lengths=None):
        return super().forward(ids, None if lengths is None else torch.arange(5) < lengths[:, None])


class WithTask(Counter):
    def forward(self, ids, task_id=None):
        return super().forward(ids)


def by_task(*parts):
    return [TensorDataset(*(part[task == TASKS] for part in parts)) for task in range(3)]


def opened(model, data, **options):
    return attach(model, None, data, data, "run", **options)


@pytest.mark.parametrize(
    ("model", "parts"),
    [
        (Counter, (IDS, LABELS, MASK)),
        (Counter, (IDS, MASK, LABELS)),
        (Counter, (IDS, LABELS, torch.arange(120), MASK.long())),
        (Counter, (IDS, MASK, MASK.long(), LABELS)),
        (Counter, (IDS.float(), LABELS, MASK.float())),
        (Counter, (IDS, LABELS, MASK.float().log()[:, None, None])),
        (WithLengths, (IDS, LABELS, LENGTHS)),
        (WithLengths, (IDS, LENGTHS, LABELS)),
    ],
)
def test_a_part_that_the_model_could_take_is_never_dropped(model, parts):
    for data in (by_task(*parts), [DataLoader(own, 8) for own in by_task(*parts)]):
        with pytest.raises(InputError, match="batch="):
            opened(model(), data)


def test_a_mask_in_a_mapping_of_extras_is_never_dropped():
    data = [[(x, y, {"mask": mask}) for x, y, mask in own] for own in by_task(IDS, LABELS, MASK)]
    with pytest.raises(InputError, match=r"train\[0\].*such as a mask"):
        opened(Counter(), data)


def test_the_refusals_advice_gives_the_model_its_mask():
    data = by_task(IDS, LABELS, MASK)
    found = measured(Counter(), data, data, batch=lambda b: ((b[0], b[2]), b[1]))
    assert found["head_accuracy", None] == 100


def test_parts_that_the_model_has_no_use_for_are_ignored():
    opened(Counter(), by_task(IDS, LABELS, torch.arange(120), TASKS))
    opened(net(), by_task(TRAIN[0], LABELS, MASK))  # it takes nothing but its input
    images = torch.rand(120, 1, 2, 2)
    opened(Counter(), by_task(images, LABELS, images.flip(3)))


def test_a_task_id_is_an_input_only_in_til():
    data = by_task(IDS, LABELS, TASKS)
    opened(WithTask(), data)
    with pytest.raises(InputError, match="batch="):
        opened(WithTask(), data, scenario="til")


@pytest.mark.parametrize(("scenario", "n_labels"), [("cil", 30_000), ("til", 15_000)])
def test_too_many_classes_are_refused_before_anything_is_measured(scenario, n_labels):
    rows = torch.arange(30_000)
    data = torch.zeros(30_000, 5), rows % n_labels, rows // 15_000
    with pytest.raises(InputError, match=r"30,000 .* limit of 25,000"):
        attach(net(), "2", data, data, "run", scenario=scenario)


def test_read_only_arrays_give_no_warning():
    np.save("x.npy", TRAIN[0].numpy())
    x = np.load("x.npy", mmap_mode="r")
    items = [[(x[row], int(LABELS[row])) for row in range(t, t + 40)] for t in (0, 40, 80)]
    was_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # or else torch warns only once in a process
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*not writable")
            measured(train=(x, LABELS, TASKS), test=TEST, buffer=x[:3])
            stream_of(items, items, "cil")
    finally:
        torch.set_warn_always(was_always)
