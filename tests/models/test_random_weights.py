import pytest
import torch

from ithaca.engine.job.job import Job
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.weights.source import ResumeSource
from ithaca.models.random_weights import draw_weights
from ithaca.parallel_state.pieces import Piece
from tests.oracle import copied, joined, make_config
from tests.ranks import run_ranks
from tests.watching import LargestTensor

MODEL = {"intermediate_size": 2100, "vocab_size": 301, "pad_token_id": 200}  # several tiles each way


def drawn(seed=0, depth_scaling=False, **model):
    architecture = make_config(model=MODEL | model).model
    weights = {name: torch.empty(shape) for name, shape in architecture.parameter_shapes().items()}
    draw_weights(
        {name: Piece.whole(w) for name, w in weights.items()},
        architecture.spec.params,
        architecture,
        seed,
        depth_scaling,
    )
    return weights


def rank_weights(config):
    trainer = Trainer(config, start_runtime(config, Job()))
    with LargestTensor() as seen:
        ResumeSource(config).fill_weights(trainer.weight_pieces())
    return copied(trainer.weight_pieces()), seen.elements


@pytest.mark.parametrize(
    ("ranks", "parallel"), [(6, {"tp": 2}), (2, {"pp": 2}), (2, {})], ids=["tp2 dp3", "pp2", "dp2"]
)
def test_the_layout_does_not_change_the_weights(ranks, parallel):
    by_rank, expected = run_ranks(ranks, rank_weights, make_config(model=MODEL, parallel=parallel)), drawn()
    torch.testing.assert_close(joined(pieces for pieces, _ in by_rank), expected, atol=0, rtol=0)
    for pieces, largest in by_rank:
        assert largest <= max(data.numel() for _, _, data in pieces.values())


def test_deviations_and_independent_streams():
    weights = drawn(initializer_range=0.1, depth_scaling=True, mlp_bias=True)
    gate, up, down = (weights[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
    assert (gate.std().item(), down.std().item()) == pytest.approx((0.1, 0.05), rel=0.02)
    other_seed = drawn(seed=1)["model.layers.0.mlp.gate_proj.weight"]
    streams = torch.stack([gate[:64], gate[64:128], up[:64], other_seed[:64]]).flatten(1)
    assert (streams.corrcoef() - torch.eye(4)).abs().max() < 0.1
    assert (weights["model.norm.weight"] == 1).all() and not weights["model.layers.0.mlp.up_proj.bias"].any()
    assert (weights["model.embed_tokens.weight"] == 0).all(1).nonzero().tolist() == [[200]]
