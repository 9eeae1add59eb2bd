"""The default split of the layers over a pipeline."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.config.load import load_config
from ithaca.engine.plan import report
from ithaca.engine.plan.activations import Activations
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.peak import _Rank
from ithaca.engine.plan.pipeline import layers_by_rank, stage_layers
from ithaca.engine.plan.resolve import cluster_for

LLAMA_405B = [
    *("model.hidden_size=16384", "model.intermediate_size=53248", "model.num_attention_heads=128"),
    *("model.num_hidden_layers=126", "train.global_batch_tokens=16M", "parallel.replicas=1", "parallel.tp=8"),
]
pipelines = st.tuples(st.integers(2, 16), st.integers(1, 8), st.integers(0, 60), st.integers(100, 20_000))


def pipeline(pp, interleave, spare_layers, vocabulary, *overrides):
    keys = [f"parallel.pp={pp}", f"parallel.pp_interleave={interleave}", f"model.vocab_size={vocabulary}"]
    return load_config("tiny", [*keys, f"model.num_hidden_layers={pp * interleave + spare_layers}", *overrides])


def by_rank(config):
    stages, pp = stage_layers(config), config.parallel.pp
    return [sum(map(len, stages[rank::pp])) for rank in range(pp)]


@given(pipelines)
def test_every_layer_has_one_stage_and_no_rank_has_a_layer_more_than_it_needs(sizes):
    config = pipeline(*sizes)
    model, length, stages, counts = config.model, config.data.seq_len, stage_layers(config), by_rank(config)
    assert [layer for stage in stages for layer in stage] == list(range(model.num_hidden_layers)) and all(stages)
    assert max(counts[:-1]) - min(counts[:-1]) <= 1 and counts[-1] <= min(counts[:-1])
    for rank in range(config.parallel.pp - 1):
        own = [len(stage) for stage in stages[rank :: config.parallel.pp]]
        assert max(own) - min(own) <= 1

    linears = sum(each.shape[0] * each.shape[1] for each in model.spec.linears.values()) / model.num_hidden_layers
    head = model.vocab_size * model.hidden_size / (linears + (length + 1) * model.num_attention_heads * model.head_size)
    best = min(
        max(last + head, -(-(model.num_hidden_layers - last) // (len(counts) - 1)))
        for last in range(config.parallel.pp_interleave, model.num_hidden_layers)
    )
    assert max(*counts, counts[-1] + head) < best + 1


@settings(max_examples=20)
@given(pipelines, st.integers(0, 2))
def test_the_plan_finds_the_rank_that_needs_the_most_memory(sizes, thirds_recomputed):
    recomputed = (sizes[0] * sizes[1] + sizes[2]) * thirds_recomputed // 3
    config = pipeline(*sizes, "memory.mode=fastest", f"memory.recompute_layers={recomputed}")
    plan = plan_for(config, cluster_for(config, config.parallel.pp, "cpu"))
    activations = {block: Activations(plan.work, block) for block in plan.work.model.places}
    ranks = [_Rank(plan.work, activations, rank) for rank in range(config.parallel.pp)]
    assert plan.peak.bytes == max(rank.peak().bytes for rank in ranks)


def test_405b_is_split_alike_at_any_interleaving_and_the_plan_says_so():
    for interleave in 1, 2, 4, 7:
        config = load_config("llama3.1-70b-8k", [*LLAMA_405B, "parallel.pp=16", f"parallel.pp_interleave={interleave}"])
        assert by_rank(config) == [7, *[8] * 14, 7]
    plan = plan_for(config, cluster_for(config, 8192, "h100"))
    assert plan.mfu > 0.33
    assert "layers by pipeline rank: 1+1+1+1+1+1+1, 2+1+1+1+1+1+1, " in report.as_text(plan)


def test_a_head_that_is_worth_layers_relieves_the_last_rank():
    """Llama 3.2 1B's has 263M parameters, and a layer 61M besides its attention."""
    keys = ["parallel.pp=2", "parallel.pp_interleave=2"]
    assert layers_by_rank(load_config("llama3.2-1b-8k", keys)) == "layers by pipeline rank: 5+4, 5+2"
    assert by_rank(load_config("llama3.2-1b-8k", [*keys, "data.seq_len=128K"])) == [8, 8]
