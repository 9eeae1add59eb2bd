"""The start-up warning for a run on a GPU whose linear attention falls to plain PyTorch."""

from collections.abc import Sequence

from ...models.delta.kernels import DeltaKernel, DeltaNeeds, Fla, unfit_for


def slow_linear_attention_warning(asked: str, kernel: DeltaKernel, needs: Sequence[DeltaNeeds]) -> str | None:
    faster = Fla()
    if kernel.key == faster.key or needs[0].device.type != "cuda":
        return None
    if unfit := unfit_for(faster, needs):
        way_out = f"{faster.name} is faster, but {unfit}"
    elif asked != "auto":
        way_out = f"Set kernels.linear_attention=auto, and install {faster.name} if need be with `{faster.install}`"
    elif missing := faster.missing():
        way_out = f"{faster.name} is faster, but {missing}. It installs with `{faster.install}`"
    else:
        way_out = f"{faster.name} is faster, but it failed its self-test"
    return (
        "warning: linear attention runs in plain PyTorch, which is slow on a GPU: it works in fp32, and launches "
        f"several kernels for every 64 tokens. {way_out}."
    )
