import json
import os
import random

import pytest

from ithaca.tools.ui import curves
from tests.tools.ui.helpers import lines, make_run


@pytest.fixture
def metrics(api):
    return make_run(api.root / "run") / "metrics.jsonl"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_a_long_run_is_thinned_to_real_points_with_every_spike(api, metrics, monkeypatch):
    monkeypatch.setattr(curves, "BLOCK_BYTES", 2**18)
    rng = random.Random(0)
    losses = {step: round(2 + rng.random() / 10, 5) for step in range(1, 100_004)}
    spikes = {step: rng.choice([0.5, 9.0]) for step in [2, *range(777, 100_000, 3331), 100_002]}
    losses |= spikes
    metrics.write_text("".join(f'{{"step": {step}, "loss": {loss}}}\n' for step, loss in losses.items()))
    shown = dict(zip(*api.get("curves", name="run")["loss"], strict=True))
    assert len(shown) <= 2 * curves.BUCKETS + 2 and {1, 100_003} <= shown.keys()
    assert spikes.items() <= shown.items() <= losses.items()
    assert api.get("curves", name="run", first=500, last=1500.5)["loss"][0] == list(range(499, 1502))
    steps = [
        step
        for at in range(0, 100_004, 1000)
        for step in api.get("curves", name="run", first=at + 1, last=at + 1000)["loss"][0]
    ]
    assert set(steps) == losses.keys()  # none is lost between two blocks


def test_only_what_is_new_is_read_and_a_cut_is_noticed(api, metrics, monkeypatch):
    parsed, parse = [], curves._parse
    monkeypatch.setattr(curves, "_parse", lambda text: parsed.append(text.decode()) or parse(text))
    half = lines([6])
    metrics.write_text(lines(range(1, 6)) + half[:12])
    assert api.get("curves", name="run")["loss"][0] == [1, 2, 3, 4, 5] and api.get("run", name="run")["step"] == 5
    append(metrics, half[12:] + lines([7]))
    for _ in range(2):
        assert api.get("curves", name="run")["loss"][0] == [1, 2, 3, 4, 5, 6, 7]
    assert parsed == [lines(range(1, 6)), lines([6, 7])]

    os.truncate(metrics, len(lines(range(1, 4))))
    append(metrics, lines([4], restart=True, loss=5) + lines(range(5, 12), loss=5))  # longer than before
    shown = api.get("curves", name="run")
    assert shown["loss"][0] == list(range(1, 12)) and shown["loss"][1][3:] == [5] * 8 and shown["restart"][0] == [4]
    metrics.write_text("")
    assert api.get("curves", name="run") == {}


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace("null", "NaN", 1).replace("null", "-Infinity", 1),
        lambda text: text.replace("\n", '\nnull\n\0\0{"step": "x"}\n{"loss": 3}\n' + "[" * 5000 + "\n", 1),
    ],
    ids=["clean", "windows", "no last line end", "non-finite", "junk"],
)
def test_validation_and_odd_rows(api, metrics, saved):
    source = 'valid_loss/a "b"/ü'
    rows = [{"step": step, "loss": 2.5, "mfu": 0.4, "other": [step]} for step in range(1, 3001)]
    rows[9] |= {"loss": None, "mfu": None}
    rows[19] |= {"skipped": True}
    rows[999] |= {"valid_loss": 2, source: 1.5}
    rows[2999] |= {"valid_loss": 1, source: 1.25, "valid_loss/later": 3}
    metrics.write_text(saved("".join(json.dumps(row) + "\n" for row in rows)), newline="")
    shown = api.get("curves", name="run")
    assert shown["valid_loss"] == [[1000, 3000], [2, 1]] and shown[source] == [[1000, 3000], [1.5, 1.25]]
    assert shown["valid_loss/later"] == [[3000], [3]] and shown["skipped"][0] == [10, 20]
    assert api.get("curves", name="run", first=9, last=11)["mfu"] == [[8, 9, 11, 12], [0.4] * 4]
    assert api.get("run", name="run")["step"] == 3000


def test_utf_16_is_named(api, metrics):
    metrics.write_text(lines([1]), "utf-16")
    assert "UTF-16" in api.get("curves", 400, name="run")["error"]
