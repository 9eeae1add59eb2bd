import math

import pytest
import torch

from ithaca.models.ops.rotary import Rotary, rotate
from tests.oracle import assert_matches, make_config, transformers_model

CPU = torch.device("cpu")
SCALINGS = [
    {"rope_type": "linear", "factor": 4},
    {"rope_type": "dynamic", "factor": 2},
    {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16},
    {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
    {"rope_type": "yarn", "factor": 16, "beta_fast": 8, "beta_slow": 2, "truncate": False},
    {"rope_type": "yarn", "factor": 4, "attention_factor": 1.5},
    {"rope_type": "yarn", "factor": 4, "mscale": 0.7, "mscale_all_dim": 1.2},
]


def test_far_positions_keep_their_angles_in_bf16():
    positions = [256, 257, 131071]
    rotary = Rotary(make_config(model={"head_dim": 64}).model.rope, 131072, CPU)
    x = torch.cat([torch.ones(3, 1, 32), torch.zeros(3, 1, 32)], dim=2).bfloat16()
    rotated = rotate(x, *rotary.tables(torch.tensor(positions)))[:, 0]
    exact = [[f(p * 10000 ** (-i / 32)) for f in (math.cos, math.sin) for i in range(32)] for p in positions]
    torch.testing.assert_close(rotated.double(), torch.tensor(exact, dtype=torch.float64), atol=1e-7, rtol=2**-8)
    assert not torch.equal(rotated[0], rotated[1])


@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
@pytest.mark.parametrize("length", [300, 8192])
def test_scaled_tables_equal_transformers(scaling, length):
    model = make_config(model={"head_dim": 64, "max_position_embeddings": 2048, "rope_scaling": scaling}).model
    positions = torch.arange(length)
    expected = transformers_model(model).model.rotary_emb(torch.zeros(1), positions[None])
    for table, wanted in zip(Rotary(model.rope, length, CPU).tables(positions), expected, strict=True):
        # Transformers' angles are fp32, so their own error grows with the position.
        assert ((table[:, 0] - wanted[0, :, :32]).abs() <= 3e-7 * (positions[:, None] + 1)).all()


@pytest.mark.parametrize("scaling", SCALINGS[:4], ids=lambda scaling: scaling["rope_type"])
def test_a_model_longer_than_it_was_trained(scaling):
    model = {"max_position_embeddings": 24, "rope_scaling": scaling}
    assert_matches(2, model=model, parallel={"ring": 2}, data={"document_mask": False})
