"""How long a step takes: its arithmetic, the wait for the slowest rank, and the traffic that it cannot hide."""

from ..config.schema import Config
from .arithmetic import arithmetic_seconds
from .documents import Documents
from .exposed import ExposedTraffic, beyond
from .flops import token_flops
from .hardware import Hardware
from .kernels import Kernels
from .network import Link
from .spreading import balances, slowest_data_rank
from .traffic import OPTIMIZER_LINKS, network_traffic
from .work import FORWARD_SHARE, Work

UPDATE_BYTES = 20  # A master weight is read and written, and so is its gradient, after one more read for the norm.


def useful_flops(config: Config, documents: Documents | None = None) -> float:
    """Counts a step as a run's `mfu` does. By default each sample is one document."""
    spec, documents = config.model.spec, documents or Documents.whole(config.data.seq_len)
    tokens = documents.lengths.sum() / len(documents.samples)
    a_sample = tokens * token_flops(spec, config.lora.adapters) + documents.mixing_flops(spec).mean()
    return config.train.global_batch * float(a_sample)


def step_seconds(
    work: Work, sent: dict[str, float], hardware: Hardware, kernels: Kernels, links: dict[str, Link]
) -> dict[str, float]:
    """Returns the parts of a step's time. They add up."""
    count, memory_rate = work.shape.micro_batches, hardware.memory_bytes_per_s
    seconds = arithmetic_seconds(work, hardware, kernels)
    busy, attention = sum(seconds.values()), seconds["attention"]
    traffic = ExposedTraffic(work, sent, hardware, links)
    exchanging, skew = traffic.ep(kernels)
    updated = sum(UPDATE_BYTES * pool.held(0).trained / pool.shards for pool in work.pools) + _state_bytes(work)
    seconds |= {
        "uneven work": (work.spreading.imbalance - 1) * busy + (_slowest_data_rank(work) - 1) * attention,
        "traffic": traffic.in_memory()
        + traffic.tp()
        + sum(traffic.sp(part, seconds[part]) for part in ("attention", "linear attention"))
        + traffic.ring(attention)
        + traffic.pp(busy)
        + traffic.totals()
        + exchanging,
        "skewed routing": skew,
        "sharding": traffic.sharding(busy),
        "offloading": _offloading(work, hardware, busy),
        "optimizer": updated / memory_rate + sum(map(traffic.on_matrices, work.pools, OPTIMIZER_LINKS)),
        "pipeline bubble": busy * (work.layout.pp - 1) / (count * work.config.parallel.pp_interleave),
    }
    # Each axis has been hidden by itself, but all share one network adapter.
    on_the_network = sum(network_traffic(work, sent, links).values()) / hardware.link_bytes_per_s("network")
    seconds["traffic"] += beyond(on_the_network, sum(seconds.values()))
    return seconds


def _state_bytes(work: Work) -> float:
    """Counts the bytes of reading the optimizer's state, in fp32, and of writing it back."""
    return 2 * 4 * sum(pool.held(0).state for pool in work.pools)


def _slowest_data_rank(work: Work) -> float:
    if len(work.documents.samples) == 1:
        return 1
    memory, shape, ranks = work.memory, work.shape, work.layout.size("replicas", "dp")
    meet = work.layout.dp > 1 and bool(memory.reshard_weights_layers or memory.reshard_gradients_layers)
    return slowest_data_rank(work.documents, work.spec, ranks, shape, balances(work.config), meet)


def _offloading(work: Work, hardware: Hardware, busy: float) -> float:
    """Activations leave beside the forward pass and return beside the backward pass. Nothing hides the optimizer's."""
    memory, to_host = work.memory, hardware.link_bytes_per_s("host")
    kept_features = sum(count.with_attention * block.mixer_out.features for block, count in work.count())
    a_micro_batch = memory.recompute_layers * work.stream_bytes + kept_features * work.tokens * work.value_bytes
    each_way = memory.offload_activations * work.shape.micro_batches * a_micro_batch / work.layout.pp
    waits = (beyond(each_way / to_host, share * busy) for share in (FORWARD_SHARE, 1 - FORWARD_SHARE))
    state = memory.offload_optimizer * _state_bytes(work)
    return sum(waits) + 2 * each_way / hardware.memory_bytes_per_s + state / to_host
