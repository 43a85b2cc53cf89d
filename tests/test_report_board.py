"""TensorBoard's view, through the readers that TensorBoard itself uses."""

import io
from dataclasses import asdict

import numpy as np
from helpers import quick
from PIL import Image, ImageColor
from pytest import approx
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.hparams import api_pb2, metadata

from nc_extension.store import glance
from nc_extension.store.board import ACCURACY, DIAGNOSIS, Board
from nc_extension.store.colours import PART_COLOURS


def curve(reader, line, tag):
    return [(event.step, event.tensor_proto.float_val[0]) for event in reader.Tensors(line, tag)]


def opened(folder):
    reader = EventMultiplexer(tensor_size_guidance={"scalars": 0})
    return reader.AddRunsFromDirectory(str(folder)).Reload()


END = {("head_accuracy", None): 67.1, ("probe_accuracy", None): 90}
PARTS = {"forgetting_features": 5, "forgetting_competition": 15, "forgetting_head": 30}


def test_a_run_is_one_entry_that_opens_on_its_diagnosis(tmp_path):
    board = Board(tmp_path, {})
    board.log(3, END | {("nc1_ratio", 1): 5})
    board.log(7, END | {(name, None): value for name, value in PARTS.items()})
    reader = opened(tmp_path)
    assert list(reader.Runs()) == ["."]
    assert sorted(reader.Runs()["."]["tensors"])[:2] == [DIAGNOSIS, ACCURACY]
    assert curve(reader, ".", "nc1_by_task/nc1_ratio/1") == [(3, 5)]
    assert reader.Tensors(".", "diagnosis/text_summary")[-1].tensor_proto.string_val == [
        b"After 2 tasks, the head's accuracy is 67.1% and the probe's is 90.0%. It loses 50.0 "
        b"points on past tasks: 30.0 in the head, 15.0 to competition from later classes and 5.0 "
        b"in the features."
    ]
    png = reader.Tensors(".", DIAGNOSIS)[-1].tensor_proto.string_val[2]
    across_the_bar = np.asarray(Image.open(io.BytesIO(png)))[glance.TOP + 65]
    for part, colour in PART_COLOURS.items():
        share = (across_the_bar == ImageColor.getrgb(colour)).all(1).sum() / (glance.WIDTH - 32)
        assert 100 * share == approx(PARTS[f"forgetting_{part}"], abs=0.5)


def test_the_longest_sentence_fits_its_picture():
    end = END | {(name, None): -33.3 for name in PARTS}
    image = glance.diagnosis("\udcff雪" * 99, end, glance.sentence(end, 100, "cil"))
    pixels = np.asarray(image)
    assert (pixels[-2:] == 255).all() and (pixels[:, -2:] == 255).all()


def test_an_open_tensorboard_follows_a_resumed_run(tmp_path):
    def log(value, *steps):
        board = Board(tmp_path, {})
        for step in steps:
            board.log(step, {("head_accuracy", None): value})

    log(1, 50, 100, 150)
    already_open = opened(tmp_path)
    log(2, 50, 100, 150, 200)
    for reader in (already_open.Reload(), opened(tmp_path)):
        assert curve(reader, ".", "accuracy/head_accuracy") == [(s, 2) for s in (50, 100, 150, 200)]


def test_an_unset_number_leaves_its_column_a_number(tmp_path):
    Board(tmp_path, asdict(quick()) | {"tags": {"alpha": 3, "kind": "a"}})
    stored = opened(tmp_path).PluginRunToTagToContent(metadata.PLUGIN_NAME)["."]
    experiment = metadata.parse_experiment_plugin_data(stored[metadata.EXPERIMENT_TAG])
    row = metadata.parse_session_start_info_plugin_data(stored[metadata.SESSION_START_INFO_TAG])
    numbers = {c.name for c in experiment.hparam_infos if c.type == api_pb2.DATA_TYPE_FLOAT64}
    assert numbers >= {"bottleneck_dim", "buffer_size", "buffer_percent", "lr", "tags.alpha"}
    assert not numbers & {"scenario", "augment", "tags.kind"}
    assert "bottleneck_dim" not in row.hparams
    assert (row.hparams["lr"].number_value, row.hparams["tags.alpha"].number_value) == (0.1, 3)
