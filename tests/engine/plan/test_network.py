"""Links and latencies, against counts over a layout's real groups and against the collectives that FSDP starts."""

import re
import shlex
from itertools import pairwise, permutations
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.planner import planned
from ithaca.engine.config.load import load_config
from ithaca.engine.plan.block import LEAST_MESSAGE
from ithaca.engine.plan.hardware import load_hardware
from ithaca.engine.plan.network import LAUNCH_S, links
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.plan.search import search
from ithaca.engine.runtime import flat_weights
from ithaca.parallel_state.layout import SHARD_AXES, TOKEN_AXES, Layout

H100 = load_hardware("h100")
MANUAL = (Path(__file__).parents[3] / "docs/estimates.md").read_text("utf-8")
LAYOUTS = [
    (Layout(tp=2, sp=2, ring=2, dp=4, replicas=2, pp=3, ep=16), 8),
    (Layout(tp=3, sp=2, dp=2, replicas=2, pp=2, ep=6), 8),
    (Layout(sp=16, ring=3, ep=2), 8),
    (Layout(tp=2, dp=2, pp=4, ep=4), 16),
    (Layout(dp=3, pp=4, ep=3), 6),
]


def ring(ranks):
    return list(pairwise([*ranks, ranks[0]]))


def all_pairs(ranks):
    return list(permutations(ranks, 2))


def chain(ranks):
    return list(pairwise(ranks))


def routes(layout):
    """Each axis's groups, and who sends to whom in one."""
    return {
        "tp": (layout.groups("tp"), ring),
        "sp": (layout.groups("sp"), all_pairs),
        "ring": (layout.groups("ring"), all_pairs),
        "pp": (layout.groups("pp"), chain),
        "replicas": (layout.groups("replicas"), ring),
        "fsdp": (layout.groups(*SHARD_AXES), ring),
        "ep": (layout.ep_groups(), all_pairs),
        "expert_fsdp": (layout.expert_shard_groups(), ring),
        "optimizer": (layout.groups(*TOKEN_AXES), all_pairs),
    }


@pytest.mark.parametrize(("layout", "per_node"), LAYOUTS)
def test_the_share_that_crosses_the_network_is_that_of_the_sends_between_nodes(layout, per_node):
    found = links(layout, "p2p", H100, per_node)
    for axis, (groups, sends) in routes(layout).items():
        crosses = [a // per_node != b // per_node for ranks in groups for a, b in sends(ranks)] or [False]
        assert found[axis].network_share == pytest.approx(np.mean(crosses)), axis
        assert (found[axis].name == "network") == any(crosses), axis


@pytest.mark.parametrize(("layout", "per_node"), LAYOUTS)
def test_a_gather_takes_as_long_as_the_first_ranks_part_needs_to_reach_the_last(layout, per_node):
    def walk_us(ranks):
        return sum(14 if a // per_node != b // per_node else 3.4 for a, b in pairwise(ranks))

    slowest_us = max(map(walk_us, layout.groups(*SHARD_AXES)))
    assert links(layout, "p2p", H100, per_node)["fsdp"].latency_s == pytest.approx(LAUNCH_S + slowest_us / 1e6)


def test_an_all_reduce_takes_the_tree_for_few_bytes_and_the_ring_for_many():
    link = links(Layout(tp=8, replicas=1024), "p2p", H100, 8)["replicas"]
    assert link.all_reduce_s(0) == pytest.approx(LAUNCH_S + 2 * 10 * 14e-6)
    assert link.all_reduce_s(0, ring_only=True) == pytest.approx(LAUNCH_S + 2 * 1023 * 14e-6)
    assert link.all_reduce_s(1e12) == pytest.approx(2e12 / 37.5e9, rel=1e-3)


@pytest.mark.parametrize("ranks", [8, 256, 512, 4096])
def test_the_plan_counts_the_collectives_that_fsdp_starts_for_a_layer(ranks):
    config = load_config("llama3.1-8b", ["train.global_batch=4096"])
    shapes = {name: param.shape for name, param in config.params().items() if name.startswith("model.layers.0.")}
    weights = {name: torch.nn.Parameter(torch.empty(shape, device="meta")) for name, shape in shapes.items()}
    group = SimpleNamespace(size=ranks, rank=0)
    with mock.patch.object(flat_weights, "all_gather") as gather:
        flat_weights.FlatWeights(weights, group, torch.device("meta"), torch.bfloat16).prefetch()
    counted = planned("llama3.1-8b", "train.global_batch=4096", ranks).work.model.block_collectives
    assert counted.gathers == counted.reductions == 32 * gather.call_count
    assert (gather.call_count == 1) == (4096 * 14336 / ranks < LEAST_MESSAGE)


def test_flat_sharding_pays_for_every_hop(tmp_path):
    """With one micro-batch, all that the forward pass cannot hide of a gather is waited for."""
    keys, seconds = "data.seq_len=8K train.global_batch=16384 memory.mode=fastest", []
    for latency in 14, 114:
        (site := tmp_path / "site.yaml").write_text(f"extends: h100\nnetwork_latency_us: {latency}")
        seconds.append(planned("llama3.1-8b", keys, 16384, str(site)).seconds["sharding"])
    gathers_and_reductions = 2 * (32 + 1)
    assert seconds[1] - seconds[0] == pytest.approx(gathers_and_reductions * 2047 * 100e-6, rel=0.01)


def test_no_step_is_shorter_than_its_bytes_take_through_one_adapter(tmp_path):
    """At some rates, the ring's bytes and the pipeline's could each hide behind the arithmetic, but not both."""
    keys, busy = "data.seq_len=128K parallel.ring=4 parallel.pp=2 train.global_batch=256 memory.mode=fastest", []
    for rate in 0.05, 0.1, 0.2, 0.4, 50:
        (site := tmp_path / "site.yaml").write_text(f"extends: h100\nnetwork_gb_per_s: {rate}\ndevices_per_node: 1")
        plan = planned("llama3.2-1b", f"{keys} parallel.pp_interleave=8", 8, str(site))
        busy.append(sum(plan.traffic.values()) / (0.75e9 * rate) / plan.step_s)
    assert max(busy) == pytest.approx(1) and busy[-1] < 0.5


def test_muons_exchange_crosses_the_network_and_waits_for_each_peer():
    near, far = (planned("llama3.1-8b", "optimizer.name=muon train.global_batch=4096", n) for n in (8, 4096))
    assert near.traffic["optimizer"] > 0 == near.network_traffic["optimizer"]
    assert far.network_traffic["optimizer"] == pytest.approx(far.traffic["optimizer"] * 4088 / 4095)
    an_mlp_matrix_both_ways_s = 2 * 4096 * 14336 * 2 / 37.5e9
    computing_s = far.work.matrices(0).flops / 700e12
    assert far.seconds["optimizer"] > computing_s + an_mlp_matrix_both_ways_s + 2 * 4088e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "keys", "ranks"),
    [
        ("llama3.1-8b", "data.seq_len=8K train.global_batch=4096", 4096),
        ("llama3.1-70b", "data.seq_len=8K train.global_batch=4096", 4096),
        ("llama3.1-405b-8k", "", 16384),
        ("deepseek-v3", "data.seq_len=4K train.global_batch=15360", 16384),
    ],
)
def test_at_scale_the_search_keeps_busy_axes_in_a_node_and_shards_over_few_nodes(preset, keys, ranks):
    config = load_config(preset, keys.split())
    winner = search(config, cluster_for(config, ranks, "h100")).winner
    assert winner.fits and winner.links["tp"].name == winner.links["ep"].name == "node"
    assert winner.links["fsdp"].group.nodes <= 32 and winner.seconds["sharding"] < 0.1 * winner.step_s


def manual_rows(heading):
    table = MANUAL.partition(heading)[2].partition("\n#")[0]
    return [line.strip("| ").split(" | ") for line in table.splitlines() if re.match(r"\|.*`ithaca plan ", line)]


def planned_by(command):
    _, _, preset, *words = shlex.split(command.strip("`"))
    ranks = int(words.pop(words.index("--ranks") + 1)) if "--ranks" in words else None
    return planned(preset, " ".join(word for word in words if word != "--ranks"), ranks)


def test_the_manual_has_the_estimates_for_the_layouts_of_llama_3():
    published = [(8192, 1, 64, 8192, "43%"), (16384, 1, 128, 8192, "41%"), (16384, 16, 8, 131072, "38%")]
    rows = manual_rows("### Beside Llama 3")
    for (*_, command, their_mfu, mfu, recomputed), (ranks, ring, dp, length, stated) in zip(
        rows, published, strict=True
    ):
        plan = planned_by(command)
        assert plan.layout == Layout(tp=8, ring=ring, pp=16, dp=dp) and plan.cluster.ranks == ranks
        assert (plan.config.data.seq_len, plan.config.step_tokens, their_mfu) == (length, 2**24, stated)
        assert plan.fits and (mfu, recomputed) == (f"{plan.mfu:.0%}", f"{plan.memory.recompute_layers} of 126")


def test_the_manual_has_the_cost_of_flat_sharding():
    rows = manual_rows("### The network")
    assert len(rows) >= 4
    for command, *figures in rows:
        plan = planned_by(command)
        crossing = f"{sum(plan.network_traffic.values()) / 2**30:.1f}"
        assert figures == [f"{plan.links['fsdp'].group.nodes:,}", crossing, f"{plan.mfu:.0%}"], command
