import re

import pytest
import torch
from helpers import ROOT, summary

from nc_extension import InputError, attach


def test_the_examples_in_the_docs(cli):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.S):
        exec(example, names)
    assert names["ridge"](names["x"]).argmax(1).eq(names["y"]).float().mean() > 0.9
    assert names["finals"].probe_accuracy.item() > 90
    assert cli("report", names["run"].path).status == 0


DATA = (torch.eye(4), torch.arange(4), torch.tensor([0, 0, 1, 1]))
MODEL = torch.nn.Sequential(torch.nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head": "fc"}, "no module named 'fc'"),
        ({"train": (DATA[0], DATA[1][:3], DATA[2])}, "train's labels has shape"),
        ({"test": (*DATA[:2], DATA[2] * 0)}, "test must have samples of each task"),
        ({"train": (DATA[0], DATA[1] % 2, DATA[2])}, "several tasks"),
        ({"nc_evry": 1}, "nc_evry is not a setting; did you mean nc_every"),
        ({"alpha": 1}, "alpha is not a setting; .* as tags="),
        ({"nc_every": "often"}, "a setting has the wrong type"),
    ],
)
def test_bad_arguments(changes, cause):
    with pytest.raises(InputError, match=cause):
        attach(
            **{"model": MODEL, "head": "0", "train": DATA, "test": DATA, "run_dir": "run"} | changes
        )


def test_a_loop_that_ends_early_is_not_complete(tmp_path, capsys):
    with attach(MODEL, "0", DATA, DATA, "run") as monitor:
        monitor.end_task()
        with pytest.raises(InputError, match="indices"):
            monitor.end_task([4])
    assert summary(tmp_path / "run")["status"] == "failed"
    assert "The loop ended after 1 of its 2 tasks" in capsys.readouterr().err


def test_a_mistake_in_a_commands_flags_points_to_that_commands_help(cli):
    assert cli("report", "a", "b").err.endswith("b; see nc-extension report --help\n")
