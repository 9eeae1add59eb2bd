"""`ithaca plan` and `ithaca submit`, side by side on configs that are bad."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from ithaca.tools import cli

LONG = "data.tokenizer=bytes data.seq_len=1M parallel.sp=8"
BY_THE_CONFIG = [
    "tiny parallel.sp=3",
    "tiny parallel.tp=16 slurm.nodes=2",
    "tiny parallel.pp=4",
    "tiny parallel.pp=2 parallel.pp_layers=[1,2]",
    "tiny parallel.pp_interleave=2",
    "tiny parallel.ep=2",
    "tiny-moe parallel.ep=3",
    "tiny memory.recompute_layers=0 memory.head_groups=2",
    "tiny run.share_gpus=true",
    "tiny train.device=cuda slurm.hardware=cpu",
    "tiny train.device=cpu slurm.hardware=h100",
    "tiny slurm.hardware=b200",
    "tiny slurm.nodes=100000",
    "tiny slurm.nodes=65536 slurm.ranks_per_node=32",
    "tiny slurm.time=1 slurm.save_s=90",
    "tiny 'run.dir=\"a\\nb\"'",
    "tiny 'run.dir=a\\b'",
    "tiny run.dir=/a,b slurm.container=a.sif",
    "tiny slurm.container=a.sif slurm.mounts=['\"/a,b\"']",
    "tiny slurm.environment_file=text.txt",
    "tiny model.init=runs/tiny/checkpoints/step-000001",
    "tiny profile.steps=[5000]",
    "tiny profile.steps=[1] profile.ranks=[8]",
    "tiny data.skip_samples=[[5,5]]",
    "tiny 'data.train=[{path: text.txt, weight: 1}, {path: python-stdlib}]'",
    "tiny 'data.train=[{path: text.txt, weight: 0}]'",
    "tiny 'data.valid=[{path: text.txt, weight: 1}]'",
    "tiny data.megatron_order=true data.pack=true",
    "llama3.2-1b data.tokenizer=bytes data.seq_len=64 lora.rank=4",
    f"llama3.1-8b {LONG} slurm.save_s=600",
    f"llama3.1-8b {LONG} slurm.time=30",
    "recipe.yaml stages.second.parallel.sp=3",
    "recipe.yaml stages.second.run.share_gpus=true",
    "recipe.yaml stages.second.profile.steps=[5000]",
]
BY_THIS_MACHINE = [
    "tiny data.train=missing",
    "tiny data.valid=missing",
    "tiny data.seq_len=16K",
    "tiny model.init=runs/earlier",
    "tiny slurm.environment_file=gone",
    "recipe.yaml stages.second.data.seq_len=16K",
    "recipe.yaml run.stage=second",
]
TOO_LARGE = "llama3.1-70b data.tokenizer=bytes slurm.ranks_per_node=1 model.hf=null"


@pytest.fixture
def ithaca(tmp_path, monkeypatch, capsys):
    """There is no Slurm on the path. A call returns the exit code, the error and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    Path("text.txt").write_text("some text " * 1000)
    Path("recipe.yaml").write_text("extends: tiny\nstages: [{name: first}, {name: second}]")

    def run(verb, arguments):
        config, *rest = shlex.split(arguments)
        data = [] if "data.train" in arguments else ["data.train=text.txt"]
        monkeypatch.setattr(sys, "argv", ["ithaca", verb, config, *data, *rest])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr()
        return stop.value.code, f"\n{output.err}".partition("\nerror: ")[2], output.out

    return run


@pytest.mark.parametrize("arguments", BY_THE_CONFIG)
def test_plan_refuses_a_config_as_submit_does(ithaca, arguments):
    code, error, _ = ithaca("submit", f"{arguments} --dry-run")
    assert code == 2 and error
    assert ithaca("plan", arguments)[:2] == (code, error)


@pytest.mark.parametrize("arguments", BY_THIS_MACHINE)
def test_what_depends_on_this_machines_files_is_named_and_with_strict_refused(ithaca, arguments):
    code, _, text = ithaca("plan", arguments)
    assert code == 0 and "Not checked: the data" in text
    code, error, _ = ithaca("submit", f"{arguments} --dry-run")
    assert code == 2 and ithaca("plan", f"{arguments} --strict")[:2] == (code, error)


def test_a_plan_that_does_not_fit_gives_submits_message_and_with_strict_its_exit_code(ithaca):
    code, error, _ = ithaca("submit", f"{TOO_LARGE} --dry-run")
    assert code == 2 and ithaca("plan", f"{TOO_LARGE} --strict")[:2] == (code, error)
    code, _, text = ithaca("plan", TOO_LARGE)
    assert code == 0 and error in text
    assert json.loads(ithaca("plan", f"{TOO_LARGE} --json")[2])["refusal"] == error.strip()


@pytest.mark.parametrize("config", ["tiny", "recipe.yaml"])
def test_what_submit_takes_passes_a_strict_plan_which_leaves_nothing(ithaca, config):
    assert ithaca("submit", f"{config} --dry-run")[0] == 0
    code, _, text = ithaca("plan", f"{config} --strict --json --storage-gb-per-s 2 --gpu-mtbf-hours 80")
    found = json.loads(text).get("stages", [json.loads(text)])[-1]
    assert (code, found["refusal"], found["not_checked"]) == (0, None, ["the nodes' GPUs and memory"])
    assert (found["saving"]["storage_gb_per_s"], found["failures"]["job_mtbf_hours"]) == (2, 10)
    assert sorted(os.listdir()) == ["recipe.yaml", "text.txt"]


def test_the_search_offers_only_what_submit_takes(ithaca):
    Path("text.txt").write_text("some text " * 100_000)
    job = "llama3.2-1b model.hf=null data.tokenizer=bytes data.seq_len=256K slurm.ranks_per_node=4"
    unlimited = json.loads(ithaca("plan", f"{job} --search --json")[2])
    times = [entry["step_s"] for entry in unlimited["ranked"]]
    job += f" slurm.save_s={round(times[-1]) - 1}"
    found = json.loads(ithaca("plan", f"{job} --search --json")[2])
    assert 0 < len(found["ranked"]) < len(times) and found["longest_context"] < unlimited["longest_context"]
    for keys in found["ranked"][-1]["overrides"], found["longest_context_overrides"]:
        assert ithaca("submit", f"{job} {shlex.join(keys)} --dry-run")[:2] == (0, "")

    code, error, text = ithaca("plan", f"{job} slurm.save_s={round(times[0]) - 1} --search")
    assert code == 2 and "could not save in time" in error and "would fit on 8 ranks" in text
