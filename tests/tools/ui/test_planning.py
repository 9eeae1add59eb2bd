import json
from types import SimpleNamespace

import numpy as np
import pytest

from ithaca.engine.config.load import load_config
from ithaca.models.batch import MicroBatch
from ithaca.parallel_state.layout import Layout
from ithaca.parallel_state.manager import Group
from ithaca.tools.plan import plan
from tests.mock_hub import mock_hub
from tests.tools.ui.helpers import OWN_MODEL, TINY

RECIPE = {"preset": "llama3.1-8b-128k", "seq_len": "64K", "hardware": "h100", "ranks": 16}


def test_the_page_and_the_command_line_agree_on_the_downloaded_config(api, tmp_path, capsys):
    choices = RECIPE | {"data": "'a b' it\\'s", "overrides": "optimizer.lr=1e-4\n'optimizer.betas=[0.9, 0.99]'"}
    for row in api.post("search", choices=choices)["layouts"][1::3]:
        shown = api.plan(choices | {"overrides": row["overrides"], "name": "sweep/one"})
        (tmp_path / "one.yaml").write_text(shown["yaml"])
        plan("one.yaml", [], None, as_json=True)
        printed = json.loads(capsys.readouterr().out)
        assert printed.pop("refusal") is None and printed.pop("not_checked")
        assert {key: shown[key] for key in printed} == {key: row[key] for key in printed} == printed
    config = load_config("one.yaml")
    assert [source.path for source in config.data.train] == ["a b", "it's"]
    assert (config.data.seq_len, config.optimizer.betas, config.slurm.nodes) == (65536, (0.9, 0.99), 2)
    assert config.run.dir == str(api.root / "sweep/one") and not api.root.exists()


def test_every_preset_can_be_planned(api):
    for preset in api.get("options")["presets"]:
        layout = {} if preset["is_job"] else {"overrides": "parallel.sp=1"}  # A typed layout needs no search.
        shown = api.plan({"preset": preset["name"]} | layout)
        assert (shown["fits"] and not shown["notes"]) or not preset["is_job"], preset


def test_a_model_on_the_hub_is_planned_with_its_weights(api, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.commit({"config.json": json.dumps(OWN_MODEL).encode()})
        shown = api.plan({"preset": "hf", "model": "org/model"})
        assert api.post("plan", 400, choices={"preset": "hf", "model": "org/other"})["field"] == "model"
    assert shown["name"] == "model" and "the weights of org/model" in shown["model"]
    assert "hidden_size: 48" in shown["yaml"] and "init: pretrained" in shown["yaml"]


def test_keys_of_text_that_name_no_file_can_be_typed(api):
    typed = "optimizer.name=muon optimizer.schedule=linear 'train.batch_schedule={0: 64}' eval.tasks=loss"
    assert "name: muon" in api.plan(TINY | {"overrides": typed})["yaml"]


def test_a_ramp_of_batches_is_rounded_to_the_typed_length(api, tmp_path):
    (tmp_path / "ramp.yaml").write_text("extends: tiny\ntrain: {batch_schedule: {0: 1K, 10K: 4K}}")
    answer = api.post("plan", choices={"preset": "yaml", "file": "ramp.yaml", "seq_len": "96"})
    assert answer["stages"][0]["step_tokens"] == 43 * 96 and "1,056, then 4,128 tokens" in answer["notes"][0]


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"seq_len": "long"}, "seq_len", "is not a length"),
        ({"seq_len": "96K", "overrides": "train.global_batch_tokens=2M"}, "overrides", "not a multiple"),
        ({"ranks": 12}, "ranks", "8 or 16"),
        ({"ranks": 0}, "ranks", "1 to 16,384"),
        ({"ranks": "many"}, "ranks", "whole number"),
        ({"data": "web", "overrides": "data.train=code"}, "overrides", "Training data"),
        ({"preset": "yaml", "file": "none.yaml"}, "file", "There is no file"),
        ({"data": "it's"}, "data", "quot"),
        ({"overrides": "train.stepz=1"}, "overrides", "train.steps"),
        ({"overrides": "data.seq_len=8K"}, "overrides", "Context length"),
        ({"overrides": "profile.steps=[1] profile.ranks=[16]"}, "overrides", "the last rank is 15"),
    ],
)
def test_an_invalid_choice_names_its_field(api, change, field, words):
    answer = api.post("plan", 400, choices=RECIPE | change)
    assert answer["field"] == field and words in answer["error"]


def test_what_cannot_train_is_not_launched(api):
    def refusal(**change):
        return api.launch(RECIPE | {"name": "run", "overrides": "parallel.sp=8"} | change, status=400)

    assert refusal()["field"] == "data"
    assert "does not fit" in refusal(seq_len="2M", overrides="memory.mode=fastest parallel.sp=8")["error"]
    assert "parallel.sp=8 needs a multiple of 8" in refusal(ranks=4)["error"]
    assert (mistyped := refusal(data="wbe"))["field"] == "data" and "wbe matches no file" in mistyped["error"]
    assert "More need Slurm" in refusal(ranks=256, data="python-stdlib")["error"]
    assert not (api.root / "run").exists()


def test_the_picture_shows_what_the_ranks_would_hold(api):
    overrides = "parallel.tp=2 parallel.sp=3 parallel.ring=2 parallel.pp=2 parallel.ep=3 train.micro_batch=1"
    choices = TINY | {"preset": "tiny-moe", "ranks": 48, "seq_len": "48", "overrides": overrides}
    picture, layout = api.plan(choices)["picture"], Layout(tp=2, sp=3, ring=2, pp=2, dp=2, ep=3)
    assert picture["experts"] == [[[0, 6]], [[6, 11]], [[11, 16]]]
    for axis, shown in picture["axes"].items():
        groups = [[rank for rank in range(48) if shown["groups"][rank] == n] for n in range(48 // shown["size"])]
        assert groups == (layout.ep_groups() if axis == "ep" else layout.groups(axis))
    for ring, sp in np.ndindex(2, 3):
        groups = SimpleNamespace(layout=layout, ring=Group(2, ring), sp=Group(3, sp), tp=Group())
        held = MicroBatch(np.arange(48), np.arange(48), [0, 48], [], groups).tokens.tolist()
        assert [token for span in picture["tokens"][ring][sp] for token in range(*span)] == held
    assert picture["heads"] == [[[[0, 2]], [[2, 3]], [[3, 4]]], [[[4, 6]], [[6, 7]], [[7, 8]]]]
    assert picture["kv_heads"][0] == [[[0, 1]], [[1, 2]], [[1, 2]]] and picture["layers"] == [[[0, 1]], [[1, 2]]]
