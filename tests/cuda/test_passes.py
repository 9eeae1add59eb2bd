"""The passes over memory of Llama 8B's norms, rotary, SwiGLU and loss, against those of Liger-Kernel 0.8.7.

Liger's are counted from the loads and stores in its `ops/`, for a model that `apply_liger_kernel_to_llama` patched.
They include the sums and zeros that its kernels leave to torch, as Ithaca's include the copies around its own.
Liger's fused sum and RMSNorm, which that patch does not use, would make 16 passes over the stream where these make 22.
"""

from collections import Counter

import pytest

from benchmarks.ledger.causes import FUSED, cause_of
from benchmarks.ledger.ledger import TRACED_MICRO_BATCHES, ledger_of
from ithaca.engine.config.load import load_config

LAYERS, TOKENS = 2, 8192
# The bytes of one pass over each tensor, in bf16.
STREAM, KEYS, MLP, LOGITS = (2 * TOKENS * width for width in (4096, 1024, 14336, 128256))
HEAD = 2 * 4096 * 128256

SUM = 3 * STREAM  # torch reads two tensors and writes one.
RMS_NORM = (2 + 3) * STREAM  # x to y; then dy and x to dx.
ROPE = (2 + 2) * (STREAM + KEYS)  # It rewrites q and k in place, and then their gradients.
LIGER = {
    # A layer has two norms, and around each a sum on the way forward and one on the way back.
    "norms and residual sums": 2 * (RMS_NORM + 2 * SUM),
    # Rotating in place needs q, k and v from three matmuls, whose input gradients torch sums. Ithaca's share has the
    # copies that split one matmul's output and join its gradient.
    "rotary": ROPE + 2 * SUM,
    "SwiGLU": (3 + 5) * MLP,  # gate and up to their product; then those two and its gradient to theirs.
}
CROSS_ENTROPY = 3 * LOGITS  # One loop finds the log-sum-exp, and a second reads each logit and writes its gradient.
AROUND_THE_HEAD = RMS_NORM + STREAM + HEAD  # The final norm, and the zeros that both gradients start from.


def part_of(launch):
    if launch.stack[0] == "models/loss:_exponentiate":
        return "softmax"
    if any(frame.startswith("models/loss:") for frame in launch.stack):
        return "around the head"
    if cause_of(launch) != FUSED or launch.stack[0] == "models/ops/rotary:tables":  # Liger is given its tables.
        return None
    if "silu" in launch.operator:
        return "SwiGLU"
    before_attention = "models/mixers/grouped_mixing:region" in launch.stack
    is_norm_or_sum = "rms_norm" in launch.operator or launch.operator.startswith(("aten::add", "aten::sum"))
    return "rotary" if before_attention and not is_norm_or_sum else "norms and residual sums"


@pytest.fixture(scope="module")
def moved(on_h100):
    """The bytes of each part in one micro-batch."""
    config, parts = load_config("llama3.1-8b-8k", [f"model.num_hidden_layers={LAYERS}"]), Counter()
    launches = on_h100(ledger_of, config).trace.launches
    for launch in launches:
        if launch.phase == launches[-1].phase and launch.work.kind == "other":
            parts[part_of(launch)] += launch.work.bytes
    return {part: total / TRACED_MICRO_BATCHES for part, total in parts.items()}


# No kernel can do without reading its inputs and writing its outputs, so less than `least` means a launch was missed.
@pytest.mark.parametrize(
    ("part", "least"), [("norms and residual sums", 2 * RMS_NORM), ("rotary", ROPE), ("SwiGLU", 8 * MLP)]
)
def test_a_layer_moves_no_more_than_with_liger(moved, part, least):
    assert least <= round(moved[part] / LAYERS) <= LIGER[part]


def test_the_loss_moves_no_more_than_with_liger(moved):
    assert moved["softmax"] == pytest.approx(CROSS_ENTROPY, rel=1e-4)  # It also writes two numbers a token.
    assert RMS_NORM <= moved["around the head"] <= AROUND_THE_HEAD < LOGITS
