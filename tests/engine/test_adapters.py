"""LoRA and QLoRA on every layout give the loss and the gradients of PEFT on one process."""

import shutil

import pytest
import torch

from ithaca.engine.cluster.inputs import check_inputs
from ithaca.engine.config.load import config_from_dict
from ithaca.engine.diagnostics.verify import verify
from ithaca.engine.job.job import Job
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.parallel_state.errors import Refusal
from ithaca.tools.cli import export
from tests.engine.runs import column, rank_train, run, run_config, stored, write_corpus
from tests.engine.test_parity import assert_layout_matches
from tests.oracle import make_config
from tests.ranks import run_ranks
from tests.tiny_hf import make_model

LORA = {"rank": 3, "alpha": 5}
# tp2 cuts both row-parallel linears inside a block of 64.
WIDE = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 24}


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("dp1", {"recompute_layers": 1}),
        ("tp2", {}),
        ("tp2 sp2", {}),
        ("tp2 sp2", {"mode": "smallest", "tile_tokens": 10}),
        ("dp2 ring2", {"mode": "lean"}),
    ],
)
def test_adapters_on_every_linear(name, memory):
    assert_layout_matches(name, lora=LORA, memory=memory)


def test_some_targets_with_biases_and_heads_that_tp_does_not_divide():
    model = {"model_type": "qwen2", "num_attention_heads": 9, "num_key_value_heads": 3}
    lora = LORA | {"targets": ["v_proj", "o_proj"]}
    steps = assert_layout_matches("tp2 replicas2", lora=lora, model=model, memory={"head_groups": 2})
    assert {name.split(".")[-3] for name in steps[0].grads} == {"v_proj", "o_proj"}


def test_pipeline_stages_that_have_nothing_to_train():
    parallel = {"pp_interleave": 2, "pp_layers": [0, 1, 1, 0]}
    assert_layout_matches("pp2 dp2", lora=LORA, parallel=parallel, model={"tie_word_embeddings": True})


@pytest.mark.parametrize(("name", "mode"), [("dp2", "fastest"), ("tp2 sp2", "smallest")])
def test_a_4_bit_base_computes_as_its_dequantised_weights(name, mode):
    assert_layout_matches(name, lora=LORA | {"quantize": "nf4"}, model=WIDE, memory={"mode": mode})


def held_bytes(config):
    trainer = Trainer(config, start_runtime(config, Job()))
    moments = [piece.data for piece in trainer.optimizer.pieces().values()]
    held = [*trainer.weights.values(), *trainer.frozen.values(), *trainer.stages[0].buffers()]
    return sum(x.numel() * x.element_size() for x in [*held, *moments])


@pytest.mark.parametrize(("quantize", "bits"), [("none", 16), ("nf4", 4.5)])
def test_frozen_weights_have_no_master_copy_or_moments(quantize, bits):
    config = make_config(lora=LORA | {"quantize": quantize}, model=WIDE, train={"dtype": "bf16"})
    all_shapes = config.model.parameter_shapes()
    whole, linears, adapters = (
        sum(torch.Size(shape).numel() for shape in shapes.values())
        for shapes in (
            all_shapes,
            {name: all_shapes[name] for name in all_shapes if "_proj" in name},
            config.trained_shapes(),
        )
    )
    assert run_ranks(1, held_bytes, config) == [2 * (whole - linears) + bits / 8 * linears + 12 * adapters]


def rank_verify(config):
    verify(config, Job())


def test_verify_in_bf16(tmp_path):
    sections = {"lora": LORA | {"quantize": "nf4"}, "parallel": {"tp": 2}, "train": {"dtype": "bf16"}}
    run_ranks(2, rank_verify, run_config(tmp_path, "run", **sections))


def test_a_run_stores_its_adapters_alone_and_resumes_on_another_layout(tmp_path):
    run(tmp_path, "base", train={"steps": 2})
    tuning = {"lora": LORA | {"quantize": "nf4"}, "model": {"init": str(tmp_path / "base")}}
    run(tmp_path, "unbroken", **tuning)
    run(tmp_path, "broken", 2, parallel={"tp": 2}, run={"stop_at_step": 4}, **tuning)
    shutil.copytree(tmp_path / "broken", tmp_path / "paused")
    run(tmp_path, "broken", 2, parallel={"sp": 2}, **tuning)
    assert column(tmp_path / "broken", "loss") == pytest.approx(column(tmp_path / "unbroken", "loss"), abs=5e-6)
    tensors, _ = stored(tmp_path / "broken")
    assert len(tensors) == 3 * 2 * 7 * 2 and all(".lora_" in key for key in tensors)

    # A new stage finds the base behind the adapters.
    stage = {"init": str(tmp_path / "paused"), "init_keep": ["data"]}
    run(tmp_path, "stage", lora=tuning["lora"], model=stage, train={"steps": 1})
    assert column(tmp_path / "stage", "loss") == pytest.approx(column(tmp_path / "unbroken", "loss")[4:5], abs=5e-6)

    with pytest.raises(Refusal, match=r"lora\.rank is 0, but .*ithaca export"):
        run(tmp_path, "full", model=stage)
    with pytest.raises(Refusal, match=r"lora\.alpha is 6"):
        run(tmp_path, "paused", **tuning | {"lora": tuning["lora"] | {"alpha": 6}})
    with pytest.raises(Refusal, match=r"Remove `optimizer` from model\.init_keep"):
        run(tmp_path, "warm", lora=LORA, model=tuning["model"] | {"init_keep": ["optimizer"]})


def test_adapters_stay_on_their_base_when_its_run_trains_on(tmp_path, capsys):
    run(tmp_path, "base", train={"steps": 2})
    tuning = {"lora": LORA, "model": {"init": str(tmp_path / "base")}, "train": {"steps": 3}}
    run(tmp_path, "unbroken", **tuning)
    run(tmp_path, "paused", run={"stop_at_step": 1}, **tuning)
    export(tmp_path / "unbroken", tmp_path / "before", "hf", None)

    run(tmp_path, "base", train={"steps": 3})
    run(tmp_path, "paused", **tuning)
    assert column(tmp_path / "paused", "loss") == column(tmp_path / "unbroken", "loss")
    run(tmp_path, "stage", lora=LORA, model={"init": str(tmp_path / "paused")}, optimizer={"lr": 0}, train={"steps": 1})
    export(tmp_path / "stage", tmp_path / "after", "hf", None)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("before", "after")}) == 1
    export(tmp_path / "stage", tmp_path / "peft", "peft", None)
    assert "base/checkpoints/step-000002" in capsys.readouterr().err

    shutil.rmtree(tmp_path / "base/checkpoints/step-000002")
    with pytest.raises(Refusal, match=r"were trained on other weights than.*step-000002"):
        run(tmp_path, "paused", **tuning)
    with pytest.raises(Refusal, match="were trained on other weights than"):
        check_inputs(run_config(tmp_path, "paused", **tuning), "train", fetch_weights=False)


@pytest.mark.parametrize(
    "name", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight", "model.norm.weight"]
)
def test_a_base_that_differs_in_one_value_is_refused(tmp_path, name):
    model = make_model(tmp_path / "model", num_hidden_layers=3)
    text = {"train": {"steps": 2, "device": "cpu"}, "data": {"train": write_corpus(tmp_path / "corpus"), "seq_len": 8}}
    keys = text | {"model": {"hf": str(tmp_path / "model"), "init": "pretrained"}, "lora": LORA}
    config = config_from_dict(keys | {"run": {"dir": str(tmp_path / "run"), "stop_at_step": 1}})
    run_ranks(2, rank_train, config)
    export(tmp_path / "run", tmp_path / "same", "hf", None)
    model.get_parameter(name).data.view(-1)[-1] += 1e-3
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(Refusal, match="were trained on other weights than"):
        run_ranks(1, rank_train, config)
    for format in "hf", "peft":
        with pytest.raises(Refusal, match="were trained on other weights than"):
            export(tmp_path / "run", tmp_path / format, format, None)


def test_the_step_of_a_base_is_not_sought_among_adapters(tmp_path):
    run(tmp_path, "base", train={"steps": 2})
    first = {"lora": LORA, "train": {"steps": 3}}
    run(tmp_path, "first", model={"init": str(tmp_path / "base")}, run={"stop_at_step": 2}, **first)
    (tmp_path / "base").rename(tmp_path / "moved")  # which the first stage's own step 2 does not know
    run(tmp_path, "first", model={"init": str(tmp_path / "moved")}, **first)
    assert (tmp_path / "first/checkpoints/step-000002").is_dir()

    second = {"lora": LORA, "model": {"init": str(tmp_path / "first")}, "train": {"steps": 2}}
    run(tmp_path, "unbroken", **second)
    run(tmp_path, "paused", run={"stop_at_step": 1}, **second)
    run(tmp_path, "paused", **second)
    assert column(tmp_path / "paused", "loss") == column(tmp_path / "unbroken", "loss")
