"""TensorBoard's view, through the readers that TensorBoard itself uses."""

from dataclasses import asdict

from helpers import quick
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.hparams import api_pb2, metadata

from nc_extension.store.board import Board


def curve(reader, line, tag):
    return [(event.step, event.tensor_proto.float_val[0]) for event in reader.Tensors(line, tag)]


def opened(folder):
    reader = EventMultiplexer(tensor_size_guidance={"scalars": 0})
    return reader.AddRunsFromDirectory(str(folder)).Reload()


def test_lines_that_share_a_chart_each_have_a_folder(tmp_path):
    values = {("head_accuracy", None): 1, ("probe_accuracy", None): 2, ("deep_forgetting", None): 3}
    Board(tmp_path, {}).scalars(7, values | {("nc1_ratio", 0): 4, ("nc1_ratio", 1): 5})
    reader = opened(tmp_path)
    assert curve(reader, "readout/head", "At a glance/accuracy") == [(7, 1)]
    assert curve(reader, "readout/probe", "At a glance/accuracy") == [(7, 2)]
    assert curve(reader, "readout/probe", "At a glance/forgetting") == [(7, 3)]
    assert curve(reader, "task/1", "Each task/nc1_ratio") == [(7, 5)]
    assert curve(reader, ".", "nc1_by_task/nc1_ratio/1") == [(7, 5)]


def test_the_three_parts_share_a_chart(tmp_path):
    Board(tmp_path, {}).scalars(7, {("forgetting_features", None): 1, ("forgetting_head", 0): 2})
    reader = opened(tmp_path)
    assert curve(reader, "part/features", "At a glance/parts") == [(7, 1)]
    assert curve(reader, ".", "forgetting/forgetting_features") == [(7, 1)]
    assert curve(reader, ".", "forgetting_by_task/forgetting_head/0") == [(7, 2)]


def test_an_open_tensorboard_follows_a_resumed_run(tmp_path):
    def log(value, *steps):
        board = Board(tmp_path, {})
        for step in steps:
            board.scalars(step, {("head_accuracy", None): value})

    log(1, 50, 100, 150)
    already_open = opened(tmp_path)
    log(2, 50, 100, 150, 200)
    for reader in (already_open.Reload(), opened(tmp_path)):
        for line, tag in (
            (".", "accuracy/head_accuracy"),
            ("readout/head", "At a glance/accuracy"),
        ):
            assert curve(reader, line, tag) == [(50, 2), (100, 2), (150, 2), (200, 2)]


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
