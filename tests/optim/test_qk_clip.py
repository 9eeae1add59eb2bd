"""QK-clip shrinks the logits of the heads that pass the limit, by just that much, and changes nothing else."""

import pytest
import torch

from tests.engine.runs import column, run
from tests.engine.test_parity import layout
from tests.long_context.reference import DEEPSEEK, loud_weights
from tests.oracle import make_config, relative_error, run_ithaca, uneven_samples

from .reference import logits_by_document

LIMIT = 6
MODELS = {"grouped keys, with biases": {"model_type": "qwen2"}, "latent": DEEPSEEK | {"first_k_dense_replace": 2}}


def clipped(name, model, **sections):
    """At a rate of 0, only the clip moves the weights. Of seven samples, some ranks get padding instead."""
    ranks, parallel = layout(name)
    optimizer, train = {"name": "muon", "lr": 0, "qk_clip": LIMIT}, {"steps": 1, "global_batch": 7}
    config = make_config(model=model, optimizer=optimizer, train=train, parallel=parallel, **sections)
    weights, samples = loud_weights(config), uneven_samples(config)
    return config, weights, samples, run_ithaca(ranks, config, weights, samples)[0].weights


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_logits_shrink_by_the_limit_over_the_largest_log_sum_exp(model):
    config, first, samples, last = clipped("", model)
    before, sharers = logits_by_document(config, first, samples), 1 if "q_lora_rank" in model else 2
    for layer in range(2):
        largest = torch.stack([each[layer].logsumexp(2).amax(1) for each in before]).amax(0)
        shares = (LIMIT / largest).clamp(max=1).view(-1, sharers).amin(1).repeat_interleave(sharers)
        assert layer or shares.min() < 0.95 < 1 == shares.max()
        own = {name: x for name, x in last.items() if name.startswith(f"model.layers.{layer}.")}
        for old, new in zip(before, logits_by_document(config, first | own, samples), strict=True):
            torch.testing.assert_close(
                new[layer].tril(), shares[:, None, None] * old[layer].tril(), atol=1e-5, rtol=1e-5
            )
    changed = {name.split(".")[-2] for name in first if not torch.equal(first[name], last[name])}
    assert changed == ({"q_b_proj", "kv_b_proj"} if sharers == 1 else {"q_proj", "k_proj"})
    if sharers == 1:
        name = "model.layers.0.self_attn.kv_b_proj.weight"
        assert torch.equal(*(weights[name].view(8, 14, -1)[:, 6:] for weights in (first, last))), "values have changed"

    for name, memory in ("tp3 dp2", "fastest"), ("pp2 sp2 ring2", "smallest"):
        found = clipped(name, model, memory={"mode": memory})[-1]
        assert max(relative_error(found[name], weight) for name, weight in last.items()) < 1e-6


def test_by_default_it_leaves_weights_alone_that_muon_has_not_trained_from_scratch(tmp_path):
    def clips(name, optimizer="muon", **model):
        model |= {"model_type": "llama", "initializer_range": 2}  # Its logits are in the hundreds.
        said = run(tmp_path, name, model=model, optimizer={"name": optimizer}, train={"steps": 1})
        [heads] = column(tmp_path / name, "clipped_heads")
        assert ("QK-clip holds" in said) == bool(heads)
        return heads

    assert not clips("adamw", "adamw") and clips("scratch") == 16
    assert not clips("tuned", init=str(tmp_path / "adamw"))
    assert not clips("tuned_on", init=str(tmp_path / "tuned"), init_keep=["optimizer"])
    assert clips("next", init=str(tmp_path / "scratch"), init_keep=["optimizer"])
