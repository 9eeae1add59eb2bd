"""The search's shortcuts, against trying every layout with every saving."""

import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.plan.estimate import for_hardware, plan_for
from ithaca.engine.plan.search import SHOWN, _layouts, _variants, search
from ithaca.engine.plan.settled import cluster_for


@pytest.mark.parametrize(("length", "ranks"), [("4K", 8), ("128K", 8), ("512K", 16)])
def test_the_search_passes_over_no_faster_layout(length, ranks):
    config = load_config("llama3.1-8b", [f"data.seq_len={length}", "train.global_batch=16"])
    cluster = cluster_for(config, ranks, "h100")
    times = []
    for laid_out, layout in _layouts(for_hardware(config, cluster.hardware), cluster):
        plans = (plan_for(variant, cluster) for variant in _variants(laid_out, layout))
        times += sorted(plan.step_s for plan in plans if plan.fits)[:1]
    assert len(times) > SHOWN, "the search should have something to leave out"
    assert [plan.step_s for plan in search(config, cluster).ranked] == sorted(times)[:SHOWN]
