"""Every optional back end that this machine has. The others are skipped, with the reason."""

import pytest
import torch

from ithaca.engine.optim.fused_adamw import choose_adam
from ithaca.engine.optim.self_test import self_test_adam
from ithaca.models.attention.kernels import KERNELS, Needs, choose_kernel
from ithaca.models.attention.masks import Mask
from ithaca.models.ops.fp8 import fp8_candidates
from ithaca.models.ops.norms import choose_norm
from ithaca.models.self_test import self_test_attention, self_test_fp8, self_test_norm
from ithaca.parallel_state.errors import Refusal
from tests.engine.runs import column
from tests.gpu.jobs import MODEL, TUNED, run
from tests.models.attention.test_kernels import MASKS, kernel_and_dense

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")]
GPU = torch.device("cuda", 0)
KEYS = [kernel.key for kernel in KERNELS if kernel.key != "cpu"]
LONG = 0, 3, 2500, 2600, 6696  # two documents for cuDNN, one of them padded
CHOOSE = {
    "attention": lambda asked, device: choose_kernel(asked, Needs(device, torch.bfloat16, 64)),
    "fp8": fp8_candidates,
    "adam": choose_adam,
    "norm": choose_norm,
}


def chosen(choose, *args):
    try:
        return choose(*args)
    except Refusal as refusal:
        pytest.skip(str(refusal))


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("key", KEYS)
def test_attention_proves_itself(key, head_size):
    wanted = Needs(GPU, torch.bfloat16, head_size, windowed=True)
    assert self_test_attention(chosen(choose_kernel, key, wanted), wanted) is None


@pytest.mark.parametrize("key", KEYS)
def test_attention_equals_the_textbooks_under_every_mask(key):
    kernel = chosen(choose_kernel, key, Needs(GPU, torch.bfloat16, 16, windowed=True)).for_self_test()
    for mask in [*MASKS.values(), Mask(LONG, LONG, causal=True, window_left=None)]:
        found, expected = kernel_and_dense(kernel, mask, device=GPU, dtype=torch.bfloat16)
        torch.testing.assert_close(found, expected, atol=2**-5, rtol=2**-6)


@pytest.mark.parametrize("backend", ["transformer_engine", "torchao", "emulated"])
def test_fp8_proves_itself(backend):
    assert self_test_fp8(chosen(fp8_candidates, backend, GPU)[0], GPU, torch.bfloat16) is None


def test_apex_proves_itself():
    assert self_test_adam(chosen(choose_adam, "apex", GPU), GPU) is None
    assert self_test_norm(chosen(choose_norm, "apex", GPU), GPU, torch.bfloat16) is None


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    "key, asked",
    [("attention", key) for key in KEYS]
    + [("fp8", "transformer_engine"), ("fp8", "torchao"), ("adam", "apex"), ("norm", "apex")],
)
def test_a_compiled_run_follows_torchs_kernels_and_resumes_on_them(tmp_path, key, asked, ranks):
    chosen(CHOOSE[key], asked, GPU)
    settings, plain = {"model": MODEL, "train": TUNED, "parallel": {"tp": min(ranks, 2)}}, {"attention": "torch"}
    run(tmp_path, "plain", ranks, kernels=plain, **settings)
    run(tmp_path, "other", ranks, kernels=plain | {key: asked}, run={"stop_at_step": 5}, **settings)
    run(tmp_path, "other", ranks, kernels=plain, **settings)
    assert column(tmp_path / "other", "loss") == pytest.approx(column(tmp_path / "plain", "loss"), rel=0.02)
