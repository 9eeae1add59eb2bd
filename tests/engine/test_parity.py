"""Every layout gives Transformers' loss, gradient norm, gradients and updated weights, over three steps in fp32."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.models.ops.matmuls import THINNEST_SLICE
from tests.oracle import (
    assert_matches,
    assert_same,
    joined_steps,
    loud_weights,
    make_config,
    make_sample,
    rank_steps,
    reference,
    uneven_samples,
)
from tests.ranks import run_ranks


def layout(name):
    """`tp2 dp2` -> 4 ranks and their `parallel` section."""
    sizes = {part.rstrip("0123456789"): int(part.lstrip("abcdefghijklmnopqrstuvwxyz")) for part in name.split()}
    return int(np.prod(list(sizes.values()))), {axis: size for axis, size in sizes.items() if axis != "dp"}


def assert_layout_matches(name, samples=None, parallel=None, **sections):
    ranks, sizes = layout(name)
    if not any(axis in name for axis in ("dp2", "dp3", "dp4", "replicas", "pp")):  # two micro-batches, as at dp2
        sections["train"] = {"global_batch": 4} | sections.get("train", {})
    return assert_matches(ranks, samples, parallel=sizes | (parallel or {}), **sections)


def rank_steps_of_each(configs, weights, samples):
    return [rank_steps(config, weights, samples) for config in configs]


@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        pytest.param(name, True, marks=pytest.mark.slow) if compiled and name != "dp1" else (name, compiled)
        for name in ("dp1", "dp2", "sp2 dp2", "replicas2 dp2", "sp4", "tp2 sp2 dp2")
        for compiled in (False, True)
    ],
    ids=lambda value: {False: "eager", True: "compiled"}.get(value),
)
def test_layouts_with_and_without_document_masks(name, compiled):
    ranks, parallel = layout(name)
    configs = [
        make_config(
            parallel=parallel, data={"document_mask": mask}, train={"compile": compiled}, optimizer={"eps": 1e-8}
        )
        for mask in (True, False)
    ]
    weights, samples = loud_weights(configs[0]), uneven_samples(configs[0])
    by_rank = run_ranks(ranks, rank_steps_of_each, configs, weights, samples)
    for i, config in enumerate(configs):
        assert_same(joined_steps([steps[i] for steps in by_rank]), reference(config, weights, samples))


@pytest.mark.parametrize("name", ["dp4", "tp2 sp2", "tp4", "tp3", "replicas2 tp2", "dp2 pp2", "pp2"])
def test_gradients_are_not_scaled_by_a_groups_size(name):
    assert_layout_matches(name)


@pytest.mark.parametrize("mode", ["p2p", "all_gather"])
@pytest.mark.parametrize("name", ["sp2 ring2", "tp2 ring2", "dp2 ring2", "ring3"])
@pytest.mark.parametrize("mask", [True, False], ids=["documents", "rows"])
def test_ring(name, mode, mask):
    assert_layout_matches(name, parallel={"ring_mode": mode}, data={"document_mask": mask})


@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "llama", "head_dim": None},
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "pad_token_id": 60},
        {"model_type": "qwen2", "tie_word_embeddings": True},
        {"model_type": "mistral", "sliding_window": 6},
        {"model_type": "qwen3", "sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"]},
    ],
    ids=["llama", "llama with biases", "tied qwen2", "mistral", "qwen3 with one window"],
)
@pytest.mark.parametrize("mode", ["fastest", "smallest"])
def test_families(model, mode):
    assert_layout_matches("tp2 sp2", model=model, memory={"mode": mode})


@pytest.mark.parametrize("name", ["sp2", "ring2", "ring4"])
@pytest.mark.parametrize("mode", ["p2p", "all_gather"])
def test_the_window_is_kept(name, mode):
    model = {"model_type": "mistral", "sliding_window": 6}
    parallel = {"ring_mode": mode} if "ring" in name else {}
    assert_layout_matches(name, model=model, parallel=parallel, train={"micro_batch": 1 + (mode == "p2p")})


@pytest.mark.parametrize("kv_heads", [2, 1])
@pytest.mark.parametrize("name", ["sp4", "tp2 sp2", "tp4"])
def test_fewer_kv_heads_than_ranks(name, kv_heads):
    assert_layout_matches(name, model={"num_key_value_heads": kv_heads})


@pytest.mark.parametrize(
    ("name", "heads", "kv_heads"),
    [("sp8", 28, 4), ("tp8", 28, 4), ("tp2 sp2", 9, 3), ("sp3", 14, 2), ("sp4", 2, 1), ("sp3 ring2", 2, 2)],
)
@pytest.mark.parametrize("mode", ["fastest", "smallest"])
def test_heads_that_the_ranks_do_not_divide(name, heads, kv_heads, mode):
    model = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    assert_layout_matches(name, model=model, memory={"mode": mode})


@pytest.mark.parametrize(("name", "length"), [("tp2 sp2", 31), ("sp2 ring2", 13), ("sp4", 2)])
def test_padding_never_shows(name, length):
    data = {"seq_len": length, "document_mask": length > 2}  # one-token documents give Q and K no gradient to compare
    assert_layout_matches(name, data=data, train={"micro_batch": 3, "global_batch": 7})


@pytest.mark.parametrize("batch", [5, 1])
def test_a_batch_that_dp_does_not_divide(batch):
    assert_layout_matches("dp3", train={"global_batch": batch, "micro_batch": 1})


@pytest.mark.parametrize(
    ("name", "parallel", "layers"),
    [
        ("tp2 sp2 pp2", {}, 3),
        ("pp3", {}, 4),
        ("pp2 dp2", {"pp_interleave": 2}, 5),
        ("pp2 ring2", {"pp_interleave": 2, "pp_layers": [0, 2, 1, 0]}, 3),
        ("pp2 replicas2", {"pp_layers": [3, 0]}, 3),
    ],
)
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_pipelines(name, parallel, layers, tied):
    model = {"num_hidden_layers": layers, "tie_word_embeddings": tied}
    assert_layout_matches(name, parallel=parallel, model=model, memory={"mode": "lean" if tied else "fastest"})


@pytest.mark.parametrize("name", ["dp2", "tp2", "pp2"])
def test_tied_weights_stay_one_tensor(name):
    steps = assert_layout_matches(name, model={"tie_word_embeddings": True})
    assert "lm_head.weight" not in steps[-1].weights


def test_copies_of_the_qk_norms_do_not_drift():
    assert_layout_matches("tp2", train={"steps": 5})  # joining the ranks' pieces demands bit-equal copies


def test_the_clipped_norm_counts_each_element_once():
    steps = assert_layout_matches("tp2 pp2 dp2", optimizer={"clip_grad": 0.01}, model={"tie_word_embeddings": True})
    assert all(step.grad_norm > 0.01 for step in steps)


@pytest.mark.parametrize(("name", "kv_heads"), [("sp2", 4), ("tp2 sp2", 1)])
def test_exchanges_overlapped_in_groups_of_heads(name, kv_heads):
    assert_layout_matches(name, parallel={"sp_overlap": 2}, model={"num_key_value_heads": kv_heads})


def test_tp_collectives_overlapped_in_slices():
    """Only a long micro-batch and a wide model are sliced."""
    model = {"hidden_size": 2050, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 4}
    train = {"steps": 1, "global_batch": 193, "micro_batch": 193}
    assert min(model["hidden_size"], 193 * 32 // 3) >= 2 * THINNEST_SLICE
    assert_layout_matches("tp3", rows_with(*[[]] * 193), model=model, train=train)


def test_z_loss():
    assert_layout_matches("tp2 sp2", train={"z_loss": 0.05})


@pytest.mark.parametrize(
    "memory",
    [
        {"mode": "lean"},
        {"mode": "smallest"},
        {"mode": "smallest", "overlap_groups": True, "tile_tokens": 6, "loss_tile_tokens": 6},
        {"recompute_layers": 1},
        {"recompute_layers": "all", "keep_attention_layers": 1},
        {"head_groups": 2},
        {"tile_tokens": 10},
        {"loss_tile_tokens": 7},
        {"offload_activations": True},
        {"offload_optimizer": True},
        {"reshard": True},
        {"reshard_weights_layers": 1},
        {"reshard_gradients_layers": 1},
        {"keep_inputs_every": 2},
    ],
    ids=lambda memory: " ".join(f"{key}={value}" for key, value in memory.items()),
)
@pytest.mark.parametrize("name", ["dp1", "tp2 sp2"])
def test_savings_change_nothing(name, memory):
    assert_layout_matches(name, memory=memory)


@pytest.mark.slow
def test_everything_at_once_compiled():
    assert_layout_matches(
        "tp2 ring2 pp2",
        model={"tie_word_embeddings": True, "sliding_window": 9},
        memory={"mode": "smallest", "tile_tokens": 16, "loss_tile_tokens": 16},
        train={"compile": True, "z_loss": 0.01},
    )


def rows_with(*starts):
    return lambda config: [make_sample(config, np.random.default_rng(i), row) for i, row in enumerate(starts)]


@pytest.mark.parametrize(("name", "micro_batch"), [("dp1", 1), ("dp1", 2), ("dp1", 4), ("dp2", 1), ("pp2", 2)])
def test_the_loss_is_no_mean_of_means(name, micro_batch):
    rows = rows_with(*(range(targets + 1, 33) for targets in (1, 5, 17, 32)))
    assert_layout_matches(name, rows, train={"global_batch": 4, "micro_batch": micro_batch})


@pytest.mark.parametrize("name", ["sp4", "tp2 ring2"])
def test_ranks_and_steps_without_targets(name):
    steps = assert_layout_matches(name, rows_with(range(5, 33), range(1, 33), []), train={"global_batch": 1})
    assert (steps[1].loss, steps[1].grad_norm) == (0, 0)


@pytest.mark.parametrize("name", ["sp2", "ring2", "pp2"])
def test_documents_do_not_see_each_other(name):
    assert_layout_matches(name, rows_with(*[[5, 6, 20, 32]] * 4), train={"global_batch": 4})


@st.composite
def experiments(draw):
    sizes, ranks = {}, 1
    for axis in draw(st.permutations(["tp", "sp", "ring", "pp", "dp", "replicas"])):
        sizes[axis] = draw(st.sampled_from([size for size in (2, 1, 3) if ranks * size <= 8]))
        ranks *= sizes[axis]
    del sizes["dp"]
    kv_heads = draw(st.integers(1, 4))
    model = {
        "model_type": draw(st.sampled_from(["qwen3", "qwen2", "mistral"])),
        "vocab_size": draw(st.integers(50, 140)),
        "intermediate_size": draw(st.integers(20, 70)),
        "num_hidden_layers": sizes["pp"] + draw(st.integers(0, 2)),
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * draw(st.integers(-(-sizes["tp"] // kv_heads), 5)),
        "sliding_window": draw(st.none() | st.integers(2, 30)),
        "tie_word_embeddings": draw(st.booleans()),
    }
    memory = {
        "mode": draw(st.sampled_from(["lean", "smallest", "fastest"])),
        "head_groups": draw(st.none() | st.integers(1, 4)),
        "overlap_groups": draw(st.none() | st.booleans()),
        "keep_attention_layers": draw(st.none() | st.integers(0, 3)),
        "tile_tokens": draw(st.none() | st.integers(3, 40)),
        "loss_tile_tokens": draw(st.integers(3, 40)),
    }
    if sizes["ring"] > 1:
        sizes["ring_mode"] = draw(st.sampled_from(["p2p", "all_gather"]))
    data = {"seq_len": draw(st.integers(8, 60)), "document_mask": draw(st.booleans())}
    train = {"global_batch": draw(st.integers(1, 7)), "micro_batch": draw(st.integers(1, 3)), "steps": 2}
    sections = {"model": model, "parallel": sizes, "memory": memory, "data": data, "train": train}
    return ranks, draw(st.integers(0, 99)), sections


@settings(max_examples=25, phases=["generate"])
@given(experiments())
def test_any_shape_layout_and_savings(experiment):
    ranks, seed, sections = experiment
    assert_matches(ranks, lambda config: uneven_samples(config, seed), **sections)
