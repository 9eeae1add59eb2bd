"""Statistics by layer and losses by source reach every receiver, also when they are not finite."""

import json
import math
import re

import pytest

from ithaca.engine.watch.metrics_file import last_rows
from ithaca.engine.watch.watcher import Watcher
from tests.engine.watch.runs import config_in, metrics, rows
from tests.engine.watch.test_loggers import wandb_records
from tests.ranks import run_ranks

SOUND = {f"layers/{name}/{layer}": 1.5 for name in ("activation_max", "grad_norm") for layer in range(12)}
SOUND |= {"layers/grad_norm/head": 0.5, "train_loss/web/en": 2.5}
FAULTS = {"layers/activation_max/9": "inf", "layers/activation_max/10": "nan", "layers/activation_max/11": "nan"}
FAULTS |= {"layers/grad_norm/2": "-inf", "layers/grad_norm/head": "nan", "train_loss/web/en": "nan"}


def train(config):
    with Watcher(config, 0) as watcher:
        watcher.record(metrics(1))
        watcher.record(metrics(2, **SOUND))
        watcher.record(metrics(3, math.nan, skipped=True, **SOUND | {key: float(FAULTS[key]) for key in FAULTS}))


def tag(key):
    return key if key.startswith("layers/") else f"train/{key}"


def test_the_file_stays_json_and_the_terminal_stays_brief(tmp_path, capsys):
    train(config_in(tmp_path))
    _, sound, skipped = rows(tmp_path / "metrics.jsonl")
    assert SOUND.items() < sound.items() and "not_finite" not in sound
    assert skipped["not_finite"] == FAULTS and {skipped[key] for key in FAULTS} == {None}
    assert {key: str(last_rows(tmp_path, 3, 1)[-1][key]) for key in FAULTS} == FAULTS
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [["step", "1/25"], ["step", "3/25"]]


def test_tensorboard_has_each_value_and_a_joint_chart_for_each_statistic(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

    train(config_in(tmp_path, "log.tensorboard=true"))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for key, value in SOUND.items():
        found = [(event.step, str(event.value)) for event in events.Scalars(tag(key))]
        assert found == [(2, str(value)), (3, FAULTS.get(key, str(value)))]
    assert [event.value for event in events.Scalars("train/not_finite")] == [0, 6]
    [layout] = events.Tensors("custom_scalars__config__")
    lines = {
        chart.title: sum(bool(re.match(chart.multiline.tag[0], each)) for each in events.Tags()["scalars"])
        for chart in Layout.FromString(layout.tensor_proto.string_val[0]).category[0].chart
    }
    assert lines == {"activation_max": 12, "grad_norm": 13, "train_loss": 1}


@pytest.mark.slow
def test_wandb_has_each_value(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    run_ranks(1, train, config_in(tmp_path, "log.wandb.mode=offline"))
    _, sound, skipped = (
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
        if record.HasField("history")
    )
    assert {key: sound[tag(key)] for key in SOUND} == SOUND and sound["train/not_finite"] == 0
    assert {key: str(skipped[tag(key)]) for key in FAULTS} == FAULTS and skipped["train/not_finite"] == 6
