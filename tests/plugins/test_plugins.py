"""A plugin's family, sublayer, loss terms, optimizer and schedule, on real ranks and against plain PyTorch."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from ithaca.engine import Shard, Step
from ithaca.engine.config.dump import dump_config
from ithaca.engine.config.load import load_config
from ithaca.engine.diagnostics.rehearsal import trace
from ithaca.engine.export.export import export
from ithaca.engine.optim.adamw import AdamW
from ithaca.engine.optim.schedules import WarmupStableDecay
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.plan.spreading import placement_costs
from ithaca.models import Param, register
from ithaca.models.plugins import VARIABLE
from ithaca.parallel_state import Failure, Refusal
from tests.engine.runs import column, rank_train, stored
from tests.engine.test_parity import layout
from tests.engine.test_verify import rank_verify
from tests.oracle import (
    assert_same,
    joined_steps,
    loud_weights,
    make_config,
    rank_steps,
    start_trainer,
    uneven_samples,
)
from tests.plugins.reference import reference_steps
from tests.ranks import FORK_SERVER, run_ranks

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/plugin"
PLUGINS = json.dumps([str(EXAMPLE / "ithaca_conv.py"), str(ROOT / "tests/plugins/extras.py")])
ALL_AT_ONCE = {
    "model": {"model_type": "conv_hybrid", "conv_taps": 3, "sublayers": [{"type": "sparse_mlp", "layers": [1]}]},
    "loss": {"focal": {}, "drift": True},
    "optimizer": {"name": "whitened", "lr": 0.02},
}
SMALL = "model.hidden_size=32 model.intermediate_size=48 data.seq_len=32 train.device=cpu train.dtype=fp32"
OWN_OPTIMIZER = "optimizer.name=whitened optimizer.schedule=inverse_sqrt optimizer.shift=3 optimizer.warmup_steps=1"


def with_plugins(function, *args):
    os.environ[VARIABLE] = PLUGINS
    return function(*args)


def on_ranks(ranks, function, *args):
    return run_ranks(ranks, with_plugins, function, *args)


def steps_and_reference(sections):
    config = make_config(**ALL_AT_ONCE | sections)
    weights, samples = loud_weights(config), uneven_samples(config)
    trainer = start_trainer(config, weights)
    terms = trainer.compute_gradients(trainer.batcher(samples, 0)).terms
    steps = rank_steps(config, weights, samples)
    return steps, terms, None if trainer.groups.rank else reference_steps(config, weights, samples)


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        ("tp2 sp2", {"memory": {"mode": "smallest", "tile_tokens": 12, "loss_tile_tokens": 12}}),
        ("tp2 ring2", {}),
        ("sp3 ring3", {"memory": {"mode": "lean"}, "train": {"steps": 1, "global_batch": 2}}),  # One has no head.
        ("pp2 dp2", {"memory": {"recompute_layers": 1}}),
        ("sp2", {"memory": {"keep_inputs_every": 2}}),  # A layer that runs again must not count its loss again.
        ("tp3", {"lora": {"rank": 4, "targets": ["value_proj", "out_proj", "fc2"]}, "memory": {"mode": "lean"}}),
        pytest.param("tp2", {"train": {"compile": True}, "memory": {"recompute_layers": 1}}, marks=pytest.mark.slow),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else value,
)
def test_every_kind_at_once_matches_plain_pytorch(name, sections):
    ranks, parallel = layout(name)
    steps, terms, (reference, *_) = zip(
        *on_ranks(ranks, steps_and_reference, sections | {"parallel": parallel}), strict=True
    )
    assert_same(joined_steps(steps), reference[0])
    assert list(terms) == [pytest.approx(reference[1][0], rel=1e-5)] * ranks


def steps_of_reused_linears(compiles):
    model, train = {"sublayers": [{"type": "reusing"}]}, {"steps": 1, "global_batch": 2, "compile": compiles}
    config = make_config(model=model, train=train, memory={"recompute_layers": 1})
    return rank_steps(config, loud_weights(config), uneven_samples(config))


@pytest.mark.slow
def test_a_linear_that_is_changed_or_used_twice_has_its_whole_gradient_when_compiled():
    assert_same(*(joined_steps(on_ranks(1, steps_of_reused_linears, compiles)) for compiles in (True, False)))


def test_the_installed_example_is_verified_recomputed_at_tp2_sp2(tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target"]
    subprocess.run([sys.executable, "-m", *install, tmp_path / "site", source], check=True)
    verify = [sys.executable, "-m", "ithaca.tools", "verify", EXAMPLE / "conv.yaml", *SMALL.split()]
    verify += ["parallel.tp=2", "parallel.sp=2", "memory.mode=smallest", "--nproc", "4"]
    without = subprocess.run(verify, capture_output=True, text=True)
    assert without.returncode == 2 and "conv_hybrid" in without.stderr and "if a plugin has it" in without.stderr
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    said = subprocess.run(verify, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert "2 layers recomputed" in said.stdout and "all 21 gradients agree" in said.stdout, said.stderr


def example(keys):
    return load_config(EXAMPLE / "conv.yaml", f"{SMALL} {keys}".split())


def trained(keys):
    rank_train(example(keys))


def verified(keys):
    return rank_verify(example(keys))


def test_verify_finds_an_optimizer_that_depends_on_the_layout():
    assert "whitened against one rank" in on_ranks(2, verified, f"{OWN_OPTIMIZER} parallel.tp=2")[0]
    with pytest.raises(Failure, match=r"does not agree with one rank .* the update of model"):
        on_ranks(2, verified, f"{OWN_OPTIMIZER} optimizer.on_shards=true")


def exported_and_read_back(run, out):
    export(run, out, "hf", "fp32", print)
    back = load_config("tiny", [f"model.hf={out}", "model.init=pretrained"])
    return back.model.spec == load_config(run / "config.yaml").model.spec


def test_a_plugins_run_resumes_on_another_layout_and_is_exported(tmp_path):
    keys = f"{OWN_OPTIMIZER} train.steps=4 optimizer.min_lr_ratio=0 optimizer.lr=0.02"
    on_ranks(1, trained, f"{keys} run.dir={tmp_path}/whole")
    keys += f" run.dir={tmp_path}/parts"
    on_ranks(2, trained, f"{keys} run.stop_at_step=2 parallel.tp=2 memory.mode=smallest")
    with pytest.raises(Refusal, match=r"optimizer\.name is adamw, but .* whitened"):
        on_ranks(1, trained, f"train.steps=4 run.dir={tmp_path}/parts")
    with pytest.raises(Refusal, match=r"model\.conv_taps is 5, but .* 3"):
        on_ranks(1, trained, f"{keys} model.conv_taps=5")
    on_ranks(2, trained, keys)
    for metric in "loss", "loss/focal":
        assert column(tmp_path / "parts", metric) == pytest.approx(column(tmp_path / "whole", metric), abs=5e-6)
    assert column(tmp_path / "parts", "lr") == pytest.approx([0.02 * (4 / (step + 3)) ** 0.5 for step in (1, 2, 3, 4)])
    torch.testing.assert_close(stored(tmp_path / "parts")[0], stored(tmp_path / "whole")[0])
    assert on_ranks(1, exported_and_read_back, tmp_path / "parts", tmp_path / "out") == [True]
    with pytest.raises(Refusal, match=r"conv_hybrid.* if a plugin has it"):
        export(tmp_path / "parts", tmp_path / "without", "hf", None, print)


def estimated_and_traced():
    keys = "model.num_hidden_layers=3 model.vocab_size=8192 data.seq_len=8K train.global_batch=2 memory.mode=fastest "
    keys += "model.sublayers=[{type:\tsparse_mlp,width:\t65536,layers:\t[1]}]"
    config = load_config("llama3.2-1b", keys.split(" "))
    found = trace(plan_for(config, cluster_for(config, 2, "h100")))
    own = load_config("llama3.2-1b", [*keys.split(" "), "optimizer.name=whitened"])
    state = [plan_for(each, cluster_for(each, 2, "h100")).peak.parts["optimizer"] for each in (config, own)]
    return found.estimated_tensor_bytes, found.tensor_bytes, state


def test_the_planner_knows_layers_that_differ_and_an_optimizers_state():
    with ProcessPoolExecutor(1, FORK_SERVER) as pool:  # A trace makes a process group of its own.
        estimated, traced, (two_moments, one) = pool.submit(with_plugins, estimated_and_traced).result()
    assert estimated == pytest.approx(traced, rel=0.1)
    assert one == pytest.approx(two_moments / 2, rel=1e-6)


BAD_KEYS = {
    "model.conv_taps=0": r"model\.conv_taps must be greater than 0",
    "loss.focal.gama=1": r"did you mean loss\.focal\.gamma",
    "loss.focal.gamma=x": r"loss\.focal\.gamma must be a whole number",
    "loss.fokal=true": "'fokal' is not one of drift, focal",
    "optimizer.momentum=0.9": "momentum has no effect with name=adamw",
    "optimizer.name=whitened optimizer.eps=1": "eps has no effect with name=whitened",
    "optimizer.name=whitened kernels.adam=apex": "kernels.adam=apex has no effect",
    "model.sublayers={type:\tsparse_mlp,layers:\t[2]}": "names layer 2",
    "lora.rank=2 lora.targets=in_proj": "not one of gate_proj, value_proj, out_proj",
    "optimizer.name=os.system": "not one of adamw, galore, muon, whitened",
}


def refuses_each():
    for keys, words in BAD_KEYS.items():
        with pytest.raises(Refusal, match=words):
            load_config(EXAMPLE / "conv.yaml", keys.split(" "))
    with pytest.raises(Refusal, match="by_document=true needs one of Ithaca's own mixers in every layer"):
        placement_costs(example("parallel.by_document=true"))
    assert not example("loss.focal=false").loss_terms
    assert example("loss.focal.gamma=5 loss.focal=true").loss.terms["focal"].gamma == 5


def keeps_what_was_meant(folder):
    (folder / "resolved.yaml").write_text(dump_config(load_config("tiny")))
    (folder / "own.yaml").write_text("extends: resolved.yaml\nmodel: {sublayers: [{type: sparse_mlp}]}")
    (folder / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 2}')
    config = load_config(folder / "own.yaml", [f"model.hf={folder}", "lora.rank=2"])
    assert config.model.hidden_size == 4096 and config.lora.targets[-2:] == ["fc1", "fc2"]

    @register("slow_adam")
    class SlowAdam(AdamW):
        betas: tuple[float, float] = (0.5, 0.6)

        def update(self, shard, step):
            shard.weight.fill_(7)

    @register("clashing")
    class Clashing(WarmupStableDecay):
        eps: float = 0.5

    optimizer = load_config(folder / "resolved.yaml", ["optimizer.name=slow_adam"]).optimizer
    optimizer.update_all([shard := Shard("w", Param((1,)), torch.ones(1), torch.ones(1), {}, (), None)], Step(1, 0.1))
    assert optimizer.betas == (0.5, 0.6) and shard.weight == 7
    with pytest.raises(Refusal, match="AdamW and Clashing both have a key eps"):
        load_config("tiny", ["optimizer.schedule=clashing"])
    keys = ["optimizer.name=whitened", "optimizer.schedule=clashing", "optimizer.decay_share=0.3"]
    assert load_config("tiny", keys).optimizer.decay_share == 0.3


def test_layers_of_a_config_and_subclasses_keep_what_was_meant(tmp_path):
    on_ranks(1, keeps_what_was_meant, tmp_path)


def test_a_plugins_keys_are_typed_and_never_ignored():
    on_ranks(1, refuses_each)
