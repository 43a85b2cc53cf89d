"""scikit-learn's probes, fitted on several threads at once."""

import threading
import warnings

import pytest
from helpers import metrics, run, same_tensors, summary, weights

from nc_extension.readouts import probes

SHORT = {"n_classes": 8, "n_tasks": 4, "n_iters": 12, "nc_every": 0, "threads": 2}


@pytest.mark.parametrize(
    ("options", "n_in_threads"),
    [({"probe": "paper"}, 3), ({"probe": "authors", "scenario": "til"}, 13)],
    ids=["the three parts", "the heads of TIL"],
)
def test_they_give_the_values_of_one_fit_at_a_time(
    tmp_path, monkeypatch, no_pictures, options, n_in_threads
):
    fitted, in_threads, filters = probes._fitted, [], list(warnings.filters)

    def noting(*arguments):
        in_threads.append(threading.current_thread() is not threading.main_thread())
        return fitted(*arguments)

    monkeypatch.setattr(probes, "_fitted", noting)
    together = run(tmp_path / "together", **SHORT | options)
    assert sum(in_threads) == n_in_threads
    assert ("ignore", None, Warning, None, 0) not in set(warnings.filters) - set(filters)

    monkeypatch.setattr(probes, "MOST_AT_ONCE", 1)
    alone = run(tmp_path / "alone", **SHORT | options)
    assert sum(in_threads) == n_in_threads
    assert same_tensors(weights(alone), weights(together))
    assert metrics(alone).equals(metrics(together)) and summary(alone) == summary(together)
