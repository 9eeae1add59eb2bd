"""The start-up warning for a run whose attention falls to a kernel that was written for older GPUs."""

from ...models.attention.kernels import Kernel, Needs, faster_kernel
from ...models.attention.kernels.cudnn import Cudnn
from ...models.mixers.softmax import SoftmaxAttention
from ..config.schema import Config
from ..plan.flops import token_flops
from ..plan.hardware import SHORT_DOCUMENT, load_hardware

_H100 = load_hardware("h100")
MATMUL_RATE = _H100.matmul_flops("bf16")
FAST_ATTENTION_RATE, SLOW_ATTENTION_RATE = _H100.attention_flops("bf16", SHORT_DOCUMENT, [False, True]).tolist()
SLOWDOWN = f"{FAST_ATTENTION_RATE / SLOW_ATTENTION_RATE:.1f} times as long"
LEAST_LOSS = 0.01  # A smaller share of the step is not worth a warning.


def slow_attention_warning(config: Config, kernel: Kernel, needs: Needs, heads: int) -> str | None:
    """`heads` is the number of query heads in one call of `kernel`."""
    if not (faster := faster_kernel(kernel, needs)):
        return None
    loss, which = _worst_loss(config, kernel, heads)
    if loss < LEAST_LOSS:
        return None
    if config.kernels.attention != "auto":
        way_out = f"Set kernels.attention=auto, and install it if need be with `{faster.install}`"
    elif missing := faster.missing():
        way_out = f"It cannot run here: {missing}. It installs with `{faster.install}`"
    else:
        return None  # It failed its self-test, which has a warning of its own.
    return (
        f"warning: attention{which} runs on FlashAttention 2, which has no code for this GPU. By an estimate at an "
        f"H100's rates, that attention takes {SLOWDOWN}, and a step up to {loss:.0%} longer, than with {faster.name}. "
        f"{way_out}."
    )


def _worst_loss(config: Config, kernel: Kernel, heads: int) -> tuple[float, str]:
    """Returns how much longer a step is at the worst length of document, as a share, and which attention is slow."""
    seq_len, packed = config.data.seq_len, config.data.document_mask
    if not isinstance(kernel, Cudnn) or seq_len < (shortest := kernel.shortest_for(heads)):
        return _loss(config, seq_len, only_windows=False), ""
    short = f" over documents under {shortest:,} tokens"
    losses = [(_loss(config, seq_len, only_windows=True), " in sliding windows")]
    if packed:
        losses.append((_loss(config, shortest - 1, only_windows=False), short))
    if packed and config.parallel.ring > 1:  # A ring cuts documents at lengths that cuDNN has no plan for.
        losses.append((_loss(config, seq_len, only_windows=False), f"{short}, and in many of the ring's blocks,"))
    return max(losses)


def _loss(config: Config, length: int, only_windows: bool) -> float:
    """Returns that share for documents of `length` tokens."""
    spec = config.model.spec
    attentions = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, SoftmaxAttention)]
    slow_flops = sum(each.flops(length) for each in attentions if not only_windows or (each.window or length) < length)
    matmuls = length * token_flops(spec, config.lora.adapters)
    best = matmuls / MATMUL_RATE + spec.mixing_flops([length]) / FAST_ATTENTION_RATE
    return (slow_flops / SLOW_ATTENTION_RATE - slow_flops / FAST_ATTENTION_RATE) / best
