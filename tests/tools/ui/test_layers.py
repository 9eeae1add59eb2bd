import os

import pytest

from ithaca.tools.ui import curves, layers
from tests.tools.ui.helpers import by_layer, make_run, overflowed, write_rows


@pytest.fixture
def run(api):
    return make_run(api.root / "run")


def heat_map(api, statistic, **steps):
    shown = api.get("layers", name="run", statistic=statistic, **steps)
    columns = (dict(zip(shown["places"], column, strict=True)) for column in shown["values"])
    return shown, dict(zip(map(tuple, shown["steps"]), columns, strict=True))


def test_thinning_keeps_skipped_steps_spikes_and_dead_layers(api, run, monkeypatch):
    monkeypatch.setattr(layers, "BUCKETS", 10)
    monkeypatch.setattr(curves, "BUCKETS", 10)
    rows = {step: by_layer(step) if step % 5 == 0 else {} for step in range(1, 501)}
    rows[120] |= {"layers/grad_norm/3": 1e6, "layers/grad_norm/4": 0.0}
    rows[233], rows[311] = by_layer(233) | {"skipped": True}, overflowed(311)
    write_rows(run, rows)
    shown, cells = heat_map(api, "grad_norm")
    assert shown["places"] == ["embedding", *map(str, range(100)), "head"] and len(cells) == 12
    assert [steps for steps, skipped in zip(cells, shown["skipped"], strict=True) if skipped] == [
        (233, 233),
        (311, 311),
    ]
    assert (cells[105, 150]["3"], cells[105, 150]["4"]) == (1e6, 0) and set(cells[311, 311].values()) == {"nan"}
    assert shown["not_finite"] == [
        311,
        "grad_norm at embedding, 0-99, head; activation_max at 37-99; train_loss at code",
    ]
    column = heat_map(api, "activation_max")[1][311, 311]
    assert column["36"] == pytest.approx(rows[311]["layers/activation_max/36"], rel=1e-3)
    assert (column["37"], column["38"], len(column)) == ("inf", "nan", 100)
    assert set(heat_map(api, "update_norm")[1][311, 311].values()) == {None}
    assert heat_map(api, "train_loss")[1][311, 311]["code"] == "nan"
    shown, cells = heat_map(api, "grad_norm", first=110, last=125)
    assert list(cells) == [(step, step) for step in (110, 115, 120, 125)] and not shown["not_finite"]
    assert not heat_map(api, "grad_norm", first=111, last=112)[1]
    steps = api.get("curves", name="run")["train_loss/web"][0]
    assert {233, 311} < set(steps) and len(steps) < 30


def test_it_follows_a_run_that_goes_on_and_is_cut_back(api, run):
    write_rows(run, {1: {}})
    assert api.get("layers", name="run", statistic="grad_norm") == {"statistics": []}
    write_rows(run, {2: by_layer(2, 2)})
    size = (run / "metrics.jsonl").stat().st_size
    write_rows(run, {3: by_layer(3, 2), 4: {"layers/grad_norm/0": "text"}})
    shown, cells = heat_map(api, "of another run")
    assert shown["statistics"] == ["grad_norm", "update_norm", "activation_max", "train_loss"]
    assert list(cells) == [(2, 2), (3, 3)]
    os.truncate(run / "metrics.jsonl", size)
    write_rows(run, {3: {"layers/grad_norm/head": 7.0}})
    shown, cells = heat_map(api, "grad_norm")
    assert shown["steps"] == [[2, 2], [3, 3]]
    assert cells[3, 3] == {"embedding": None, "0": None, "1": None, "head": 7}


def test_a_row_of_a_very_deep_model_is_still_the_last_row(api, run):
    write_rows(run, {1: {}, 2: by_layer(2, 1000)})
    assert (run / "metrics.jsonl").stat().st_size > 2**17 and api.get("run", name="run")["step"] == 2


def test_a_validation_is_found_among_rows_that_all_have_slashes(api, run):
    rows = {step: {"experts/load": 1.5, "train_loss/web": 2.0} for step in range(1, 2000)}
    write_rows(run, rows | {1234: {"valid_loss/web": 3.0}})
    assert api.get("curves", name="run")["valid_loss/web"] == [[1234], [3]]
