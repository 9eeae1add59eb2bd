"""A run reads one commit of a hub repository from its first start on, whatever happens upstream or to the cache."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download

from ithaca.engine.checkpoint import glance_at
from ithaca.engine.config.load import load_config, load_recipe
from ithaca.engine.export.export import export
from ithaca.engine.job.team import Team
from ithaca.engine.weights.commits import pin_revisions
from ithaca.engine.weights.inheritance import inherit
from ithaca.parallel_state.errors import Refusal
from ithaca.tools import cli
from tests.engine.runs import column, rank_train
from tests.mock_hub import mock_hub, use_hub
from tests.ranks import run_ranks
from tests.tiny_hf import make_model, make_tokenizer

KEYS = ["model.hf=org/model", "model.init=pretrained", "data.train=text.txt", "data.tokenizer=null", "data.seq_len=16"]
KEYS += ["train.steps=2", "train.global_batch=2", "train.device=cpu", "train.dtype=fp32", "optimizer.warmup_steps=0"]
KEYS += ["lora.rank=2", "slurm.ranks_per_node=1"]


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("Sing, O Muse, of the man of many turns. " * 20)
    make_model("first"), make_tokenizer("first")
    model = make_model("second", rms_norm_eps=0.1)
    torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.weight)
    model.save_pretrained("second"), make_tokenizer("second", eos="<|im_end|>")
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.commit(files_of("first"))
        yield hub


def rank_start(endpoint, caches, *keys):
    """As under srun, where each rank loads the config."""
    use_hub(setattr, endpoint, Path(caches[dist.get_rank()]).resolve())
    return rank_train(load_config("tiny", [*KEYS, *keys]))


def test_one_rank_fetches_and_a_resume_on_a_cold_cache_takes_the_same_commit(hub):
    first = hub.refs["main"]
    run_ranks(2, rank_start, hub.endpoint, ["cache", "cache"], "run.dir=whole")
    files = [request for request in hub.requests if "/resolve/" in request]
    assert len(files) == len(set(files)) and len(hub.requests) - len(files) <= 5

    run_ranks(1, rank_start, hub.endpoint, ["cache"], "run.stop_at_step=1")
    hub.commit(files_of("second"))
    hub.requests.clear()
    (said,) = run_ranks(1, rank_start, hub.endpoint, ["cold"])
    assert all(first in request for request in hub.requests) and "changed: model" not in said
    assert column("runs/tiny", "loss") == pytest.approx(column("whole", "loss"), rel=1e-5)
    assert glance_at("runs/tiny").config["model"]["hf"] == f"org/model@{first}"
    for key in ("model.init=runs/tiny", "eval.weights=runs/tiny/checkpoints/step-000002"):
        assert load_config("tiny", [*KEYS, "run.dir=next", key]).model.hf == f"org/model@{first}"


def test_a_queued_job_starts_offline_after_the_cache_has_moved_on(hub, monkeypatch):
    first = hub.refs["main"]
    monkeypatch.setattr("ithaca.tools.submit.sbatch", lambda script: "1")
    monkeypatch.setattr(sys, "argv", ["ithaca", "submit", "tiny", *KEYS])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    hub.commit(files_of("second"))
    snapshot_download("org/model", allow_patterns="config.json")
    hub.state = "down"
    hub.requests.clear()
    (frozen,) = Path("runs/tiny/slurm").glob("*.yaml")
    run_ranks(1, rank_run_frozen, hub.endpoint, frozen)
    assert not hub.requests and load_config("runs/tiny/config.yaml").model.hf == f"org/model@{first}"

    shutil.rmtree("cache")
    hub.state = "up"
    monkeypatch.setattr(sys, "argv", ["ithaca", "submit", str(frozen), "--run=export"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert Path(f"cache/models--org--model/snapshots/{first}/model.safetensors").exists()


@pytest.mark.parametrize(("keys", "writes_base"), [([], False), (["model.rope_theta=5e6"], True)])
def test_a_queued_peft_export_needs_no_hub(hub, monkeypatch, keys, writes_base):
    run_ranks(1, rank_start, hub.endpoint, ["elsewhere"], *keys)
    monkeypatch.setattr("ithaca.tools.submit.sbatch", lambda script: "1")
    monkeypatch.setattr(sys, "argv", ["ithaca", "submit", "runs/tiny/config.yaml", "--run=export --format peft"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert any(Path("cache").rglob("model.safetensors")) == writes_base
    hub.state = "down"
    hub.requests.clear()
    export(Path("runs/tiny"), Path("out"), "peft", None, print)
    assert Path("out/base").exists() == writes_base and not hub.requests


def rank_run_frozen(endpoint, frozen):
    use_hub(setattr, endpoint, Path("cache").resolve())
    return rank_train(load_config(frozen))


def rank_pin(endpoint, caches):
    use_hub(setattr, endpoint, Path(caches[dist.get_rank()]).resolve())
    return pin_revisions(load_config("tiny", KEYS), Team(dist.group.WORLD)).model.hf


def test_nodes_whose_caches_differ_take_the_commit_of_rank_0(hub):
    first = hub.refs["main"]
    snapshot_download("org/model", allow_patterns="config.json")
    hub.commit(files_of("first") | {"README.md": b"Newer."})
    assert run_ranks(2, rank_pin, hub.endpoint, ["cache", "cold"]) == [f"org/model@{first}"] * 2
    hub.commit(files_of("second"))
    with pytest.raises(Refusal, match=f"Name one: model.hf=org/model@{first}"):
        run_ranks(2, rank_pin, hub.endpoint, ["cache", "colder"])


def test_the_hub_is_not_asked_about_a_model_whose_files_are_not_read(hub):
    config = load_config("llama3.2-1b", ["data.tokenizer=bytes"])
    config.model.hf = "org/model"
    assert pin_revisions(config, Team()) == config and not hub.requests


def test_a_recipes_later_stage_keeps_the_commit_although_the_cache_moves_on_meanwhile(hub):
    first, stages = hub.refs["main"], load_recipe("tiny", [*KEYS, "stages=[{name: a}, {name: b}]"]).stages
    run_ranks(1, rank_start, hub.endpoint, ["cache"], "run.dir=runs/tiny/a")
    hub.commit(files_of("second"))
    snapshot_download("org/model", allow_patterns="config.json")
    assert inherit(stages["b"]).config.model.hf == f"org/model@{first}"
