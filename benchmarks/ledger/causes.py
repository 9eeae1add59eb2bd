"""What each launch is for, from the innermost frame of its stack that says so."""

from tests.cuda.trace import Launch

FUSED = "norms, rotary and SwiGLU"
HEAD = "loss and embedding, without matmuls"
RECOMPUTATION = "recomputation's zeros, sums and copies"
UPDATE = "gradient norm and optimizer"

# By the start of a frame's `file:function`.
COLLECTIVES = {
    "engine/runtime/flat_weights:": "FSDP's collectives",
    "engine/runtime/sharding:": "FSDP's collectives",
    "models/attention/ulysses:": "the all-to-all",
    "models/attention/ring:": "the ring's collectives",
    "models/delta/group:": "the ring's collectives",
    "models/experts/exchange:": "the experts' exchange",
    "models/experts/feeding:_loads": "the experts' exchange",
    "models/": "tp's collectives",
    "pipelining:": "the pipeline's sends",
    "engine/": "the step's totals",
}
OTHERS = {
    "engine/runtime/flat_weights:": "FSDP's copies",
    "autograd:torch::autograd::AccumulateGrad": "summing gradients",
    "models/ops/nf4:": "unpacking 4-bit weights",
    "models/ops/matmuls:dense": "joining weights",
    "models/ops/fp8:": "FP8's casts",
    "models/ops/fp8_matmuls:_forward": RECOMPUTATION,
    "models/ops/fp8_matmuls:_add_to_main_grad": "summing gradients",
    "models/ops/grouped:add_gradient": "summing gradients",
    "models/ops/grouped:": "FP8's casts",
    "models/experts/permutation:": "the experts' permutations",
    "models/experts/activation:": FUSED,
    "models/experts/feeding:before_experts": FUSED,
    "models/experts/routed:": "the experts' permutations",
    "models/experts/feeding:": "routing",
    "models/ffn/feeding:after_mixing": FUSED,
    "models/execution:_both_ways": FUSED,
    "models/mixers/softmax_inputs:": FUSED,
    "models/mixers/grouped_mixing:region": FUSED,
    "models/mixers/mixing:compressed": FUSED,
    "models/ops/rotary:": FUSED,
    "models/probe:": "QK-clip",
    "engine/runtime/qk_clip:": "QK-clip",
    "models/attention/ulysses:": "the all-to-all's copies",
    "models/delta/convolution:": "linear attention's convolution and gates",
    "models/delta/": "linear attention's copies and states",
    "models/attention/latent:": "expanding the latent, without matmuls",
    "models/attention/": "attention's copies and merges",
    "models/recompute:": RECOMPUTATION,
    "models/mixers/softmax_mixing:": RECOMPUTATION,
    "models/mixers/grouped_mixing:": RECOMPUTATION,
    "models/tiles:": RECOMPUTATION,
    "models/loss:": HEAD,
    "models/embedding:": HEAD,
    "models/parameters:": "slicing weights",
    "engine/runtime/gradients:": UPDATE,
    "engine/runtime/balancer:": "routing",
    "engine/optim/": UPDATE,
}


def cause_of(launch: Launch) -> str:
    kind = launch.work.kind
    if any(frame.startswith("models/delta/kernels/") for frame in launch.stack):
        kind = "linear attention"  # A kernel's own matmuls, sums and copies are part of it.
    if any(frame.startswith("engine/optim/owners:") for frame in launch.stack) and kind != "transfer":
        return {"matmul": "the optimizer's matmuls", "collective": "the optimizer's exchange"}.get(kind, UPDATE)
    if kind in ("matmul", "attention", "linear attention"):
        return "recomputed " * _is_repeated(launch) + ("matmuls" if kind == "matmul" else kind)
    if kind == "transfer":
        return "copies to and from the host"
    if launch.stack[:1] in [("models/ops/matmuls:column_matmul",), ("models/ops/matmuls:row_matmul",)]:
        # The only other launch of theirs joins the slices that tp has reduced.
        return RECOMPUTATION if "zeros" in launch.operator else "tp's copies"
    rules = COLLECTIVES if kind == "collective" else OTHERS
    return next((cause for frame in launch.stack for start, cause in rules.items() if frame.startswith(start)), "other")


def _is_repeated(launch: Launch) -> bool:
    """A forward operator, in the backward pass of a recomputed block. Compiled with that, it has no node of its own."""
    node = next((frame for frame in launch.stack if frame.startswith("autograd:")), None)
    if "models/experts/local:backward" in launch.stack:
        return "models/experts/local:forward" in launch.stack
    operators = (frame for frame in launch.stack if frame.startswith(("models/ops/", "models/attention/")))
    return node == "autograd:_RecomputedBackward" and not any(frame.endswith("backward") for frame in operators)
