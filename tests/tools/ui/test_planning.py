import json
from types import SimpleNamespace

import numpy as np
import pytest

from ithaca.engine.config.load import load_config
from ithaca.models.batch import MicroBatch
from ithaca.parallel_state.layout import Layout
from ithaca.parallel_state.manager import Group
from ithaca.tools.plan import plan
from tests.tools.ui.helpers import TINY

RECIPE = {"preset": "llama3.1-8b-128k", "seq_len": "64K", "hardware": "h100", "ranks": 16}


def test_the_page_and_the_command_line_agree_on_the_downloaded_config(api, tmp_path, capsys):
    choices = RECIPE | {"data": "'a b' it\\'s", "overrides": "optimizer.lr=1e-4\n'optimizer.betas=[0.9, 0.99]'"}
    second = api.post("search", choices=choices)["ranked"][1]
    shown = api.post("plan", choices=choices | {"layout": second["overrides"]}, name="sweep/one")
    (tmp_path / "one.yaml").write_text(shown["yaml"])
    plan("one.yaml", [], None, as_json=True)
    printed = json.loads(capsys.readouterr().out)
    assert {key: shown[key] for key in printed} == {key: second[key] for key in printed} == printed
    config = load_config("one.yaml")
    assert [source.path for source in config.data.train] == ["a b", "it's"]
    assert (config.data.seq_len, config.optimizer.betas, config.slurm.nodes) == (65536, (0.9, 0.99), 2)
    assert config.run.dir == str(api.root / "sweep/one") and not api.root.exists()


def test_the_page_offers_no_layout_that_submit_would_refuse(api):
    choices = RECIPE | {"ranks": 8, "overrides": "slurm.save_s=1 train.global_batch=4096"}
    found = api.post("search", choices=choices)
    assert found["ranked"] == [] and "could not save in time" in found["own"]["refusal"]


def test_every_preset_can_be_planned(api):
    for preset in api.get("options")["presets"]:
        choices = RECIPE | {"preset": preset["name"], "seq_len": str(preset["seq_len"]), "ranks": preset["ranks"] or 8}
        shown = api.post("plan", choices=choices)
        assert shown["fits"] or not preset["ranks"], preset


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"seq_len": "long"}, "seq_len", "data.seq_len"),
        ({"seq_len": "100000"}, "seq_len", "not a multiple"),
        ({"ranks": 12}, "ranks", "8 or 16"),
        ({"ranks": 0}, "ranks", "1 to 16,384"),
        ({"ranks": "many"}, "ranks", "integer"),
        ({"ranks": 4}, "layout", "parallel.sp=8 needs a multiple of 8"),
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
    assert api.post("launch", 400, choices=RECIPE, name="run", where="local")["field"] == "data"
    large = RECIPE | {"seq_len": "2M", "overrides": "memory.mode=fastest"}
    assert "does not fit" in api.post("launch", 400, choices=large, name="run", where="local")["error"]
    mistyped = api.post("launch", 400, choices=RECIPE | {"data": "wbe"}, name="run", where="local")
    assert mistyped["field"] == "data" and "wbe matches no file" in mistyped["error"]
    many = RECIPE | {"ranks": 256, "data": "python-stdlib"}
    assert "--nproc 256" in api.post("launch", 400, choices=many, name="run", where="local")["error"]
    assert not (api.root / "run").exists()


def test_the_picture_shows_what_the_ranks_would_hold(api):
    overrides = "parallel.tp=2 parallel.sp=3 parallel.ring=2 parallel.pp=2 parallel.ep=3 train.micro_batch=1"
    choices = TINY | {"preset": "tiny-moe", "ranks": 48, "seq_len": "48", "overrides": overrides}
    picture, layout = api.post("plan", choices=choices)["picture"], Layout(tp=2, sp=3, ring=2, pp=2, dp=2, ep=3)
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
