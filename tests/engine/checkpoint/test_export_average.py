"""`--average` gives the mean of the single exports."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ithaca.engine.checkpoint import boxes
from ithaca.engine.checkpoint.files import CorruptCheckpoint
from ithaca.engine.checkpoint.folder import CheckpointFolder
from ithaca.engine.config.load import load_config
from ithaca.engine.export import export as exporting
from ithaca.engine.watch.divergence import LossMonitor
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.cli import export
from tests.engine.runs import rank_train
from tests.experts.reference import BIAS, GLM
from tests.experts.test_formats import TEXT, publish, train_all, tuning
from tests.ranks import run_ranks

from .helpers import MODEL, blank, cut, flip, reseal, save_steps, shard, store_for, tensors_at
from .test_export import read_whole_model

NORM = "model.norm.weight"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(boxes, "CHUNK_BYTES", 1500)


def at(run, step):
    return run / f"checkpoints/step-{step:06d}"


def mean_of(states):
    return {name: torch.stack([state[name].double() for state in states]).mean(0).float() for name in states[0]}


def weights_at(*steps):
    states = [{key[8:]: value for key, value in tensors_at(step).items() if "weights/" in key} for step in steps]
    return mean_of(states)


def averaged(source, out, count, format="hf", dtype=None):
    export(source, out, format, dtype, "none", count)
    return out


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.state_dict()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_last_checkpoints_are_averaged_across_layouts_in_every_format(run, tmp_path, one_rank, capsys):
    save_steps(run, [7], keep=9)
    assert_equal(loaded(averaged(run, tmp_path / "hf", 3)), weights_at(2, 3, 7))
    assert f"Exported the mean of steps 2, 3 and 7 from {run}/checkpoints to" in capsys.readouterr().out
    assert_equal(read_whole_model(averaged(run, tmp_path / "core", 3, "megatron"), MODEL), weights_at(2, 3, 7))
    (tmp_path / "best").symlink_to(at(run, 2))
    for number, name in enumerate([at(run, 2), tmp_path / "best"]):
        assert_equal(loaded(averaged(name, tmp_path / str(number), 2)), weights_at(1, 2))
    rounded = load_file(averaged(run, tmp_path / "bf16", 4, dtype="bf16") / "model.safetensors")
    assert_equal(rounded, {name: value.bfloat16() for name, value in weights_at(1, 2, 3, 7).items()})
    assert not list(run.glob("checkpoints/pin-*"))


def test_the_run_prunes_none_of_them_meanwhile(run, tmp_path, monkeypatch):
    def prune_then(function):
        return lambda *arguments: CheckpointFolder(run / "checkpoints").prune(keep=1) or function(*arguments)

    for name in ("open_checkpoint", "write_tokenizer"):
        monkeypatch.setattr(exporting, name, prune_then(getattr(exporting, name)))
    assert_equal(load_file(averaged(run, tmp_path / "out", 2) / "model.safetensors"), weights_at(2, 3))
    assert not at(run, 1).exists()


def test_too_few_or_none_are_refused(run, tmp_path):
    alone = shutil.copytree(at(run, 3), tmp_path / "alone")
    for source, count, message in [
        (run, 4, "only 3. Give --average 3"),
        (at(run, 2), 3, "step-000002 there are only 2"),
        (alone, 2, "only 1. Leave --average out"),
        (run, 0, "2 or more"),
    ]:
        with pytest.raises(Refusal, match=message):
            averaged(source, tmp_path / "out", count)
    assert not (tmp_path / "out").exists()


def test_a_corrupt_checkpoint_is_passed_over_only_if_it_is_the_newest(run, tmp_path, capsys):
    flip(shard(at(run, 3)))
    assert_equal(load_file(averaged(run, tmp_path / "out", 2) / "model.safetensors"), weights_at(1, 2))
    assert "step-000002 instead" in capsys.readouterr().err
    flip(shard(at(run, 1)))
    with pytest.raises(CorruptCheckpoint, match=r"step-000001/.*does not match its checksum"):
        averaged(at(run, 2), tmp_path / "other", 2)
    assert not list(tmp_path.glob("*other*"))


def test_one_that_would_spoil_the_mean_is_refused_by_name(run, tmp_path, one_rank):
    monitor = LossMonitor(sound_step=0, uniform_loss=2, hopeless_steps=3).model_dump()
    (at(run, 1) / "state.json").write_text(json.dumps({"dtype": "fp32", "monitor": monitor}))
    reseal(at(run, 1))
    with pytest.raises(Refusal, match="step-000001 was saved while its run diverged"):
        averaged(run, tmp_path / "out", 3)
    with store_for(run, keep=9) as store:
        store.save(4, blank(cut(tensors_at(4))), {"dtype": "fp32"})
        store.save(5, cut(tensors_at(5)), {"dtype": "fp32"})
        with pytest.raises(ValueError, match="other tensors or boxes"):
            store.save(6, other := cut(tensors_at(6) | {f"weights/{NORM}": torch.ones(3)}), {"dtype": "fp32"})
    for step, pieces in (6, other), (7, cut(tensors_at(7))):
        with store_for(run, keep=9) as store:
            store.save(step, pieces, {"dtype": "fp32"})
    with pytest.raises(Refusal, match="step-000004 holds nan"):
        averaged(at(run, 5), tmp_path / "out", 3)
    with pytest.raises(Refusal, match="step-000006 holds another model"):
        averaged(run, tmp_path / "out", 2)


def test_a_change_of_the_model_on_the_way_is_shown(run, tmp_path, one_rank, capsys):
    save_steps(run, [4], model=MODEL | {"rope_theta": 5e5})
    averaged(run, tmp_path / "out", 2)
    assert "after step 3, the run changed: model.rope_theta: 10000.0 -> 500000.0" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text", "adapters"])
def test_a_checkpoint_of_format_1_is_averaged_with_a_later_one(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "format_1_text", tmp_path / "runs"))
    run_ranks(1, rank_train, load_config(f"{name}.yaml", ["run.stop_at_step=3"]))
    singles = [loaded(averaged(at(Path(name), step), tmp_path / str(step), 1)) for step in (2, 3)]
    actual = loaded(averaged(Path(name), tmp_path / "mean", 2))
    torch.testing.assert_close(actual, mean_of(singles), rtol=torch.finfo().eps, atol=1e-8)  # One rounding.


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    """A model with experts and routing biases, tuned whole and with adapters."""
    folder = tmp_path_factory.mktemp("routed")
    (folder / "text.jsonl").write_text(json.dumps({"text": TEXT}) + "\n")
    publish(folder / "published/glm4_moe", GLM | {"moe_intermediate_size": 12})
    every = {"checkpoint": {"every": 1}, "optimizer": {"lr": 0.03}}
    configs = [
        tuning(folder, "whole", "glm4_moe", **every),
        tuning(folder, "lora", "glm4_moe", **every, lora={"rank": 3}),
    ]
    run_ranks(2, train_all, configs)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hf", "hf-fused"])
def test_experts_and_their_routing_biases(routed, tmp_path, format):
    singles = [loaded(averaged(at(routed / "whole", step), tmp_path / str(step), 1)) for step in (1, 2, 3)]
    assert any(BIAS in name and not torch.equal(value, singles[2][name]) for name, value in singles[0].items())
    assert_equal(loaded(averaged(routed / "whole", tmp_path / "mean", 3, format)), mean_of(singles))


def test_adapters_give_the_mean_of_their_updates(routed, tmp_path):
    import peft

    expected = mean_of([loaded(averaged(at(routed / "lora", step), tmp_path / str(step), 1)) for step in (1, 2, 3)])
    joined = peft.AutoPeftModelForCausalLM.from_pretrained(averaged(routed / "lora", tmp_path / "peft", 3, "peft"))
    assert joined.peft_config["default"].r == 9
    for actual in loaded(averaged(routed / "lora", tmp_path / "mean", 3)), joined.merge_and_unload().state_dict():
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


PEAK = """
import sys
from pathlib import Path
from ithaca.engine.export.export import export
export(Path(sys.argv[1]), Path(sys.argv[2]), "hf", None, print, "none", int(sys.argv[3]))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
def test_memory_grows_with_neither_the_count_nor_the_model(tmp_path, one_rank, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**20))  # Otherwise glibc keeps a varying number of freed blocks.

    def peak_mib(name, count):
        command = [sys.executable, "-c", PEAK, tmp_path / name, tmp_path / f"{name}-{count}", str(count)]
        return int(subprocess.check_output(command).split()[-1]) / 1024

    for name, vocab_size, steps in ("small", 2**15, 8), ("large", 2**18, 2):  # The embedding has 32 or 256 MiB.
        model = MODEL | {"vocab_size": vocab_size, "hidden_size": 256, "tie_word_embeddings": True}
        with store_for(tmp_path / name, model=model, keep=8) as store:
            weights = {f"weights/{key}": torch.ones(shape) for key, shape in store.config.trained_shapes().items()}
            for step in range(1, steps + 1):
                store.save(step, cut(weights), {"dtype": "fp32"})
    least, *others = peak_mib("small", 2), peak_mib("small", 8), peak_mib("large", 2)
    assert max(others) < least + 32
