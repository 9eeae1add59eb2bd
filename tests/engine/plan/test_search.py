"""The search's shortcuts, against trying every layout with every saving."""

import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.plan.estimate import changed, plan_for
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.plan.search import SHOWN, _layouts, _variants, search


@pytest.mark.parametrize(
    ("preset", "keys", "ranks"),
    [
        ("qwen2.5-7b", "data.seq_len=64K", 6),
        ("llama3.1-8b", "data.seq_len=2M", 8),
        ("llama3.1-8b", "data.seq_len=4K train.global_batch=16", 8),
        ("llama3.1-8b", "data.seq_len=128K train.global_batch=16", 8),
        ("llama3.1-8b", "data.seq_len=512K train.global_batch=16", 16),
    ],
)
def test_the_search_misses_nothing_that_trying_everything_finds(preset, keys, ranks):
    config = load_config(preset, keys.split())
    cluster = cluster_for(config, ranks, "h100")
    found, layouts, times = search(config, cluster), list(_layouts(config, cluster)), []
    for entry in layouts:
        plans = (plan_for(variant, cluster) for variant in _variants(*entry))
        times += sorted(plan.step_s for plan in plans if plan.fits)[:1]
    assert len(times) > SHOWN, "the search should have something to leave out"
    assert found.winner.step_s == min(times)
    assert [plan.step_s for plan in found.ranked] == sorted(times)[:SHOWN]
    beyond = {"seq_len": int(1.04 * found.longest.config.data.seq_len)}
    assert not any(plan_for(changed(option, data=beyond), cluster).fits for option, _ in layouts)
