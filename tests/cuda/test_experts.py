"""Qwen3 30B-A3B's layers on the fake H100: the plan against the trace, the host's waits, and the worst routing."""

from unittest import mock

import numpy as np
import pytest

from benchmarks.ledger.ledger import TRACED_MICRO_BATCHES, ledger_of
from ithaca.engine.config.load import load_config
from ithaca.engine.plan.speed import useful_flops
from ithaca.models.experts.rounds import Counts, Rounds

from . import jobs
from .checks import RANK_CHECKS
from .cubins import unfit_kernels

LAYERS = 3
SHALLOW = [f"model.num_hidden_layers={LAYERS}", "model.vocab_size=8192"]


def test_the_plan_agrees_with_the_ledger(on_h100):
    ledger = on_h100(ledger_of, load_config("qwen3-30b-a3b-8k", [*SHALLOW, "memory.recompute_layers=2"]))
    plan, a_step = ledger.plan, ledger.plan.work.shape.micro_batches
    assert [line for check in RANK_CHECKS for line in check(ledger.trace)] == []
    assert ledger.host_syncs == 1 + LAYERS * a_step  # Recomputation adds none.
    useful = ledger.entries["matmuls"].flops + ledger.entries["attention"].flops
    assert useful * a_step * 8 == pytest.approx(useful_flops(plan.config), rel=1e-9)
    # The trace sends whole tokens, where the plan takes their expected number.
    assert ledger.total.sent_bytes * a_step == pytest.approx(sum(plan.traffic.values()), rel=0.003)
    assert ledger.total.seconds * a_step == pytest.approx(plan.step_s - plan.seconds["skewed routing"], rel=0.03)
    assert ledger.trace.peak_bytes <= plan.peak.tensor_bytes <= 1.1 * ledger.trace.peak_bytes
    exchange = ledger.entries["the experts' exchange"]
    assert exchange.seconds < 0.7 * exchange.sent_bytes / 330e9, "a round should travel beside the other's work"
    grouped = [each for each in ledger.trace.launches if each.phase == "step 1" and "grouped_mm" in each.operator]
    assert len(grouped) == TRACED_MICRO_BATCHES * 2 * (6 * LAYERS + 2)  # It has two rounds, whatever the experts.
    assert on_h100(unfit_kernels, ledger.trace.kernels) == []


def all_to_rank_0(rounds, rank):
    even, top_k = rounds.even_counts(rank), rounds.experts.top_k
    tokens = even.picks.sum(1, keepdims=True) // (rounds.ep * top_k)
    picks = tokens * rounds.ep * (np.arange(rounds.experts.count) < top_k)
    return Counts(picks, tokens * (np.arange(rounds.ep) == 0), tokens.repeat(rounds.ep, axis=1) * (rank == 0))


def under_skew(config):
    ledgers = []
    for counts in all_to_rank_0, Rounds.fullest_counts:
        with mock.patch.object(jobs, "assumed_counts", counts):
            ledgers.append(ledger_of(config, rank=0))
    return ledgers


def test_at_128k_the_memory_holds_when_every_token_picks_the_same_experts(on_h100):
    keys = [*SHALLOW, "parallel.ep=8", "memory.recompute_layers=2", "train.global_batch_tokens=256K"]
    collapsed, fullest = on_h100(under_skew, load_config("qwen3-30b-a3b-128k", keys))
    assert [line for check in RANK_CHECKS for line in check(collapsed.trace)] == []
    assert collapsed.host_syncs == 1 + LAYERS
    in_the_step = [each.work for each in collapsed.trace.launches if each.phase == "step 1"]
    flops = sum(work.flops for work in in_the_step if "grouped" in work.unit)
    assert flops > LAYERS * 6 * 131072 * 8 * 3 * 2048 * 768, "this rank should have computed all of its group's tokens"
    assert collapsed.trace.peak_bytes <= fullest.trace.peak_bytes
    assert fullest.trace.peak_bytes == pytest.approx(fullest.plan.peak.tensor_bytes, rel=0.03)
