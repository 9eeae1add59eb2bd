"""The ledger against independent counts, and the recipes against the figures that docs/ledger.md records."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.ledger import ledger as ledgers
from benchmarks.ledger import rates
from benchmarks.ledger.ledger import ledger_of
from benchmarks.ledger.report import as_text
from benchmarks.ledger.timeline import waits
from ithaca.engine.config.load import load_config
from ithaca.engine.plan.speed import useful_flops
from ithaca.models.block import Block

from .checks import RANK_CHECKS
from .cubins import unfit_kernels
from .trace import Collective, Launch, Trace, Work

ROOT = Path(__file__).parents[2]
SMALL = "benchmarks/acceptance/main_job.yaml"


def recorded_budgets():
    """The rows of the manual's table of budgets, by their arguments."""
    table = (ROOT / "docs/ledger.md").read_text().partition("## Budgets")[2].partition("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| `")]
    return {arguments.strip("`"): figures for arguments, *figures in rows}


def figures(ledger):
    total = ledger.total
    sizes = total.flops / 1e12, ledger.other_bytes / 1e9, total.sent_bytes / 1e9
    estimates = f"{total.seconds * 1e3:,.0f}", f"{ledger.tokens_per_s:,.0f}", f"{ledger.mfu:.1%}"
    return [*(f"{size:,.2f}" for size in sizes), f"{total.launches:,.0f}", *estimates]


def config_of(arguments):
    source, *overrides = arguments.split()
    return load_config(str(ROOT / source) if source == SMALL else source, overrides)


@pytest.mark.parametrize("arguments", recorded_budgets())
def test_a_recipe_keeps_to_its_budget(on_new_h100, arguments):
    ledger = on_new_h100(ledger_of, config_of(arguments))
    found, plan = figures(ledger), ledger.plan
    assert found == recorded_budgets()[arguments], f"if that is intended, docs/ledger.md gets: {' | '.join(found)}"
    assert [line for check in RANK_CHECKS for line in check(ledger.trace)] == []
    assert "other" not in ledger.entries or ledger.entries["other"].memory_bytes < 1e6

    # The planner's formulas are tested against real ranks, and know nothing of this trace.
    a_step = plan.work.shape.micro_batches
    useful = ledger.entries["matmuls"].flops + ledger.entries["attention"].flops
    assert useful * a_step * plan.cluster.ranks == pytest.approx(useful_flops(plan.config), rel=1e-9)
    assert ledger.total.sent_bytes * a_step == pytest.approx(sum(plan.traffic.values()), rel=1e-6)
    assert plan.fits and ledger.trace.peak_bytes == pytest.approx(plan.peak.tensor_bytes, rel=0.01)
    assert ledger.total.seconds * a_step == pytest.approx(plan.step_s, rel=0.03)

    assert len(ledger.trace.kernels) > 10 and on_new_h100(unfit_kernels, ledger.trace.kernels) == []


def test_the_manual_has_the_budgets_of_the_main_recipes():
    assert {"llama3.1-8b-8k", "qwen3-4b-128k", "llama3.1-8b-128k", "qwen2.5-72b-128k"} < recorded_budgets().keys()


def with_one_more_pass(config):
    """Only the first block copies its input."""
    forward = Block.forward

    def copying(self, x, *rest):
        first.setdefault("block", self)
        return forward(self, x.clone() if self is first["block"] else x, *rest)

    first = {}
    with mock.patch.object(Block, "forward", copying):
        return ledger_of(config)


def test_one_more_pass_over_the_activations_breaks_the_budget(on_h100):
    config = config_of("llama3.1-8b-8k model.num_hidden_layers=2")
    plain, copying = on_h100(ledger_of, config), on_h100(with_one_more_pass, config)
    assert copying.other_bytes - plain.other_bytes == pytest.approx(2 * 8192 * 4096 * 2)
    assert figures(copying)[1] != figures(plain)[1]

    launches = plain.trace.launches
    logits = 8192 * 128256 * 2
    softmax = [each.work.bytes for each in launches if each.stack[0] == "models/loss:_exponentiate"]
    assert sum(softmax) == pytest.approx(ledgers.TRACED_MICRO_BATCHES * 3 * logits, rel=1e-3)
    swiglu = [each.work.bytes for each in launches if "silu" in each.operator]
    assert {round(moved / (8192 * 14336 * 2), 3) for moved in swiglu} == {3, 5}  # forward and backward


def whole_and_sampled(config):
    with mock.patch.object(ledgers, "TRACED_MICRO_BATCHES", 100):
        whole = ledger_of(config, ranks=2)
    return whole, ledger_of(config, ranks=2)


@pytest.mark.parametrize("memory", ["memory.reshard=true", "memory.reshard=false"])
def test_three_micro_batches_stand_for_a_whole_step(on_h100, memory):
    whole, sampled = on_h100(whole_and_sampled, config_of(f"{SMALL} train.global_batch=7 {memory}"))
    assert len(whole.trace.launches) > len(sampled.trace.launches)
    # A step copies all its micro-batches' tokens at its start, and adds up their losses at its end.
    for cause in whole.entries.keys() - {"copies to and from the host", "other"}:
        assert vars(sampled.entries[cause]) == pytest.approx(vars(whole.entries[cause])), cause


def test_short_documents_and_windows_shrink_attention(on_h100):
    config = config_of(f"{SMALL} model.sliding_window=100 model.layer_types=[full_attention,sliding_attention]")
    whole, packed = on_h100(ledger_of, config, 2), on_h100(ledger_of, config, 2, document_tokens=256)
    a_pair = 12 * 2 * 128  # a rank has two heads
    assert whole.entries["attention"].flops == a_pair * (1024 * 1025 / 2 + 100 * 101 / 2 + 924 * 100)
    assert packed.entries["attention"].flops == a_pair * 4 * (256 * 257 / 2 + 100 * 101 / 2 + 156 * 100)
    # The rank has two more documents' last tokens, which have no target and so skip the head.
    assert whole.entries["matmuls"].flops - packed.entries["matmuls"].flops == 2 * 6 * 256 * config.model.vocab_size


@pytest.mark.parametrize(("beside_ms", "idle_ms"), [(0, 3), (1, 2), (4, 0)])
def test_only_what_outlasts_the_work_beside_it_is_waited_for(beside_ms, idle_ms):
    def matmul(ms, after):
        return Launch("mm", "", 0, after, (), Work("matmul", 0, ms * 700e9, "bf16"))

    sent = (3e-3 - rates.COLLECTIVE_LATENCY_S) * 330e9
    gather = Launch("", "", 1, {0: 1}, (), Work("collective"), Collective("all_gather", "", (0, 1), sent))
    trace = Trace(launches=[matmul(1, {}), gather, matmul(beside_ms, {0: 1}), matmul(1, {0: 3, 1: 2})])
    assert dict(waits(trace, 8)) == pytest.approx(
        {1: idle_ms / 1e3} if idle_ms else {}, abs=rates.LEAST_KERNEL_S * 1.01
    )


def test_the_table_says_where_the_ranks_are_and_whether_they_fit(on_h100):
    keys = "data.seq_len=2M train.global_batch=1 model.intermediate_size=8192 train.compile=false parallel.sp_overlap=1"
    near, far = (
        on_h100(ledger_of, config_of(f"{SMALL} {keys} slurm.nodes={nodes} slurm.ranks_per_node={2 // nodes}"))
        for nodes in (1, 2)
    )
    fast, slow = (each.entries["the all-to-all"] for each in (near, far))
    longer_s = slow.sent_bytes / 1e9 * (1 / rates.NETWORK_GB_PER_S - 1 / rates.NVLINK_GB_PER_S)
    assert slow.seconds - fast.seconds == pytest.approx(longer_s, rel=0.02)
    lines = as_text(far).splitlines()
    assert "1 in a node" in lines[0] and lines[-1].startswith("It does not fit")


def ledger_command(arguments):
    command = [sys.executable, "-m", "benchmarks.ledger", *arguments.split()]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_command_gives_the_figures_as_json():
    done = ledger_command(f"{SMALL} --json parallel.sp=1 parallel.pp=2 --ranks 2 train.compile=false")
    assert done.returncode == 0, done.stderr
    data = json.loads(done.stdout)
    assert (data["rank"], data["host_syncs"]) == (1, 1) and "the pipeline's bubble" in data["causes"]
    assert data["collective_bytes"] == pytest.approx(1024 * 256 * 2, rel=1e-3)  # the residual stream's gradient
    assert data["launches"] == pytest.approx(sum(cause["launches"] for cause in data["causes"].values()))
    assert data["estimated_tokens_per_s"] == pytest.approx(1024 / 2 / data["estimated_seconds"])
    assert 0 < data["estimated_mfu"] < 1 and 0 < data["other_bytes"] < 1e9


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("no-such-preset", "no-such-preset"),
        ("tiny --rank 8", "from 0 to 7"),
        ("tiny parallel.sp=3", "multiple of 3 ranks"),
        ("tiny --document-tokens 100 data.document_mask=false", "data.document_mask=true"),
        ("tiny kernels.norm=apex", "kernels.norm=torch"),
        ("tiny run.share_gpus=true", "run.share_gpus=false"),
        ("tiny train.device=cpu", "train.device=cuda"),
    ],
)
def test_the_command_refuses_by_name(arguments, said):
    done = ledger_command(arguments)
    assert (done.returncode, done.stdout) == (2, "") and said in done.stderr and "Traceback" not in done.stderr
