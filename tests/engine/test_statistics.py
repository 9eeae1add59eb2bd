"""Statistics by layer: Transformers' figures on every layout, and enough to find a planted fault."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ithaca.engine import Run
from ithaca.engine.runtime.statistics import first_not_finite
from ithaca.models.block import Block
from ithaca.parallel_state import Failure
from tests.engine.runs import column, rank_train, run, run_config, stored, write_corpus
from tests.engine.test_parity import layout
from tests.experts.reference import QWEN
from tests.long_context.reference import GPT_OSS, QWEN_MOE
from tests.long_context.reference import loud_weights as weights_of_any_family
from tests.optim.reference import attended_documents, logits_by_document
from tests.oracle import documents, loud_weights, make_config, reference, reference_model, start_trainer, uneven_samples
from tests.ranks import run_ranks

DEEP = {"num_hidden_layers": 5}


def config_for(name, ep=1, **sections):
    """Seven samples leave some ranks padding, and a length of 30 is padded too."""
    ranks, parallel = layout(name)
    train, data = {"steps": 1, "global_batch": 7}, {"seq_len": 30, "train": ["prose", "code"]}
    return ranks, make_config(parallel=parallel | {"ep": ep}, train=train, data=data, **sections)


def samples_of(config):
    """None has token 0, with which padding is filled."""
    samples = enumerate(uneven_samples(config))
    return [replace(each, tokens=each.tokens.clip(1), source=["prose", "code"][i % 3 > 0]) for i, each in samples]


def rank_statistics(config, weights):
    """Returns the figures of a step that measures, and those of one that runs its forward passes again."""
    trainer = start_trainer(config, weights)
    batch = trainer.batcher(samples_of(config), 0)
    trainer.compute_gradients(batch)
    afterwards = trainer.layer_statistics(batch)
    totals = trainer.compute_gradients(batch := replace(batch, by_layer=True))
    figures = trainer.layer_statistics(batch)
    assert afterwards == pytest.approx(figures, rel=1e-6)
    trainer.update(config.optimizer.lr, totals.grad_norm)
    return figures | trainer.update_statistics()


def statistics(ranks, config, weights):
    first, *others = run_ranks(ranks, rank_statistics, config, weights)
    assert all(each == first for each in others)
    return first


def by_transformers(config, weights):
    samples, model, streams = samples_of(config), reference_model(config, weights)[0], defaultdict(list)
    [step], figures, losses = reference(config, weights, samples), {}, defaultdict(list)
    updates = {name: step.weights[name] - weights[name] for name in step.weights}
    places = {"embedding": "embed_tokens", "head": ("lm_head", "norm")} | {i: f"layers.{i}." for i in range(2)}
    for statistic, tensors in {"grad": step.grads, "weight": weights, "update": updates}.items():
        for place, starts in places.items():
            own = [x.flatten() for name, x in tensors.items() if name.removeprefix("model.").startswith(starts)]
            figures[f"layers/{statistic}_norm/{place}"] = torch.cat(own).norm().item()
    for sample in samples:
        for inputs, targets in documents(config, sample):
            logits = model(inputs[None], use_cache=False).logits[0]
            losses[sample.source] += torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()
    for place, module in [("embedding", model.model.embed_tokens), *enumerate(model.model.layers)]:
        module.register_forward_hook(lambda _, __, out, place=place: streams[place].append(out[0]))
    for inputs in (inputs for sample in samples for inputs in attended_documents(config, sample)):
        model(inputs[None], use_cache=False)
    for place, parts in streams.items():
        figures[f"layers/activation_rms/{place}"] = torch.cat(parts).square().mean().sqrt().item()
        figures[f"layers/activation_max/{place}"] = torch.cat(parts).abs().max().item()
    for layer, logits in enumerate(zip(*logits_by_document(config, weights, samples), strict=True)):
        figures[f"layers/attention_lse/{layer}"] = max(each.logsumexp(2).max().item() for each in logits)
    return figures | {f"train_loss/{source}": sum(own) / len(own) for source, own in losses.items()}


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("", {}),
        ("tp2 dp2", {"mode": "lean"}),
        ("sp2 ring2", {"mode": "smallest", "keep_inputs_every": 2}),
        ("pp2 replicas2", {}),
    ],
)
def test_they_are_transformers_figures(name, memory):
    ranks, config = config_for(name, memory=memory)
    weights = loud_weights(config)
    weights["model.embed_tokens.weight"][0] *= 50  # Padding would stand out.
    assert statistics(ranks, config, weights) == pytest.approx(by_transformers(config, weights), rel=2e-5)


@pytest.mark.parametrize(
    ("name", "ep", "sections"),
    [
        ("tp2 pp2", 2, {"model": QWEN | {"tie_word_embeddings": True}, "optimizer": {"name": "muon", "eps": 1e-5}}),
        ("ring2 dp2", 2, {"model": GPT_OSS, "optimizer": {"name": "galore", "eps": 1e-5}}),
        ("sp2 tp2", 1, {"model": QWEN_MOE, "lora": {"rank": 2, "alpha": 2}}),
    ],
)
def test_every_kind_of_layer_and_optimizer_has_one_ranks_figures(name, ep, sections):
    weights = weights_of_any_family(config_for("", **sections)[1])
    alone, found = (statistics(*config_for(*each, **sections), weights) for each in [("",), (name, ep)])
    assert found == pytest.approx(alone, rel=2e-5) and all(map(math.isfinite, found.values()))


def rows(run_dir):
    lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return [{key: math.nan if x is None else x for key, x in json.loads(line).items()} for line in lines]


def by_place(row, statistic):
    return {key.split("/")[2]: x for key, x in row.items() if key.startswith(f"layers/{statistic}/")}


def test_they_come_when_asked_for_and_change_no_bit(tmp_path):
    sources = [write_corpus(tmp_path / name, seed=seed) for seed, name in enumerate(["a", "b"])]
    for name, every in ("off", 0), ("on", 2):
        run(tmp_path, name, data={"train": sources}, train={"steps": 4}, log={"layers_every": every})
    assert [bool(by_place(row, "update_norm")) for row in rows(tmp_path / "on")] == [False, True, False, True]
    assert not any("/" in key for row in rows(tmp_path / "off") for key in row)
    assert column(tmp_path / "on", "loss") == column(tmp_path / "off", "loss")
    torch.testing.assert_close(stored(tmp_path / "on")[0], stored(tmp_path / "off")[0], atol=0, rtol=0)
    row = rows(tmp_path / "on")[1]
    assert math.hypot(*by_place(row, "grad_norm").values()) == pytest.approx(row["grad_norm"])
    low, high = sorted(row[f"train_loss/{source}"] for source in sources)
    assert low < row["loss"] < high


def train_with_a_fault_in_the_backward_pass(config):
    forward = Block.forward

    def faulty(block, x, *others):
        if block.index == 3 and x.requires_grad:
            x.register_hook(lambda grad: grad * torch.nan)  # It is the gradient that layer 2 gets.
        return forward(block, x, *others)

    Block.forward = faulty
    with pytest.raises(Failure, match="were skipped"):
        rank_train(config)


def train_with_scaled_weights(config, names, factor):
    with Run(config) as own:
        for metrics in own:
            for piece in filter(None, map(own.weight_pieces().get, names)) if metrics["step"] == 2 else ():
                piece.data.mul_(factor)


def test_a_planted_fault_is_found_from_the_statistics_alone(tmp_path):
    def planted(name, program, *arguments, every=0):
        sections = {"model": DEEP | {"model_type": "llama"}, "train": {"steps": 3}, "parallel": {"pp": 2, "tp": 2}}
        run_ranks(4, program, run_config(tmp_path, name, log={"layers_every": every}, **sections), *arguments)
        return rows(tmp_path / name)

    def not_finite(row, statistic):
        return [place for place, value in by_place(row, statistic).items() if not math.isfinite(value)]

    # The loss and the norm stay finite here, and tell nothing of where it is.
    *_, before, after = planted(
        "sharp", train_with_scaled_weights, ["model.layers.1.self_attn.q_proj.weight"], 30, every=1
    )
    growth = {
        place: lse / by_place(before, "attention_lse")[place] for place, lse in by_place(after, "attention_lse").items()
    }
    assert [place for place, factor in growth.items() if factor > 2] == ["1"]

    overflowing = [f"model.layers.3.mlp.{name}_proj.weight" for name in ("gate", "up", "down")]
    row = planted("overflow", train_with_scaled_weights, overflowing, 1e13)[-1]
    assert row["skipped"] and not not_finite(row, "weight_norm") and not by_place(row, "update_norm")
    assert not_finite(row, "activation_max") == ["3", "4"]

    row = planted("backward", train_with_a_fault_in_the_backward_pass)[0]
    assert row["skipped"] and not not_finite(row, "activation_max")
    assert not_finite(row, "grad_norm") == ["embedding", "0", "1", "2"]
    assert first_not_finite(row).endswith("in layer 2")
