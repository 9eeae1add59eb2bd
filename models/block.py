"""A decoder block: two token-wise regions around attention. Its parameters have their Hugging Face names."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from ..parallel_state.manager import Group, ProcessGroupManager
from .architecture import Architecture
from .attention.function import Attention, attend_in_groups
from .attention.heads import features, group_count, heads_over_tp
from .attention.kernels import Kernel
from .batch import MicroBatch
from .layers import Arithmetic, ColumnParallelLinear, RMSNorm, RowParallelLinear
from .memory import MemoryOptions
from .offload import Offloader
from .ops.compiling import compiled
from .recompute import Recomputation
from .regions import AfterWeights, BeforeWeights, after_attention, before_attention
from .tiles import Tiles


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a model is run, as opposed to what it computes."""

    groups: ProcessGroupManager
    kernel: Kernel
    memory: MemoryOptions = MemoryOptions()
    ring_mode: str = "p2p"
    sp_overlap: int = 1
    compile: bool = False
    fp8: str = "off"
    norm: str = "torch"

    def arithmetic(self, architecture: Architecture) -> Arithmetic:
        tp = self.groups.tp if self.groups.tp.size > 1 else Group()  # with no name, all ranks compile the same code
        return Arithmetic(tp, architecture.rms_norm_eps, self.fp8, self.norm)


class AttentionWeights(nn.Module):
    def __init__(self, architecture: Architecture, groups: ProcessGroupManager) -> None:
        super().__init__()
        hidden, size, bias = architecture.hidden_size, architecture.head_size, architecture.qkv_bias
        shares = heads_over_tp(architecture, groups.tp.size)
        query, kv = [features(s.query, size) for s in shares], [features(s.kv, size) for s in shares]
        self.q_proj = ColumnParallelLinear(hidden, query[-1].stop, bias, groups, query)
        self.k_proj = ColumnParallelLinear(hidden, kv[-1].stop, bias, groups, kv)
        self.v_proj = ColumnParallelLinear(hidden, kv[-1].stop, bias, groups, kv)
        self.o_proj = RowParallelLinear(query[-1].stop, hidden, architecture.attention_bias, groups, query)
        self.q_norm = RMSNorm(size, groups) if architecture.qk_norm else None
        self.k_norm = RMSNorm(size, groups) if architecture.qk_norm else None


class MlpWeights(nn.Module):
    def __init__(self, architecture: Architecture, groups: ProcessGroupManager) -> None:
        super().__init__()
        hidden, width, bias = architecture.hidden_size, architecture.intermediate_size, architecture.mlp_bias
        self.gate_proj = ColumnParallelLinear(hidden, width, bias, groups)
        self.up_proj = ColumnParallelLinear(hidden, width, bias, groups)
        self.down_proj = RowParallelLinear(width, hidden, bias, groups)


class Block(nn.Module):
    def __init__(self, architecture: Architecture, layer: int, execution: Execution) -> None:
        super().__init__()
        groups, memory = execution.groups, execution.memory
        self.input_layernorm = RMSNorm(architecture.hidden_size, groups)
        self.self_attn = AttentionWeights(architecture, groups)
        self.post_attention_layernorm = RMSNorm(architecture.hidden_size, groups)
        self.mlp = MlpWeights(architecture, groups)

        self.window = architecture.window(layer)
        self._memory, self._tp, self._head_size = memory, groups.tp, architecture.head_size
        self._recomputes = layer < memory.recompute_layers
        self._keeps_attention = layer < memory.keep_attention_layers
        ops = execution.arithmetic(architecture)
        self._before, self._after = (
            partial(compiled(region, collectives=groups.tp.size > 1) if execution.compile else region, ops=ops)
            for region in (before_attention, after_attention)
        )
        self._heads = heads_over_tp(architecture, groups.tp.size)[groups.tp.rank]
        self._attention = [
            Attention(heads, execution.kernel, groups.sp, groups.ring, execution.ring_mode)
            for heads in self._heads.in_groups(head_group_count(architecture, execution, layer), groups.sp.size)
        ]

    def forward(
        self, x: Tensor, rotary: tuple[Tensor, Tensor], batch: MicroBatch, offloader: Offloader | None
    ) -> Tensor:
        before, after = self._weights()
        plan = batch.plans[self.window]
        if not self._recomputes:
            attended = attend_in_groups(self._attention, partial(self._project, [x, *rotary], before), plan)
            return self._after([x, *attended], after)[0]
        recomputation = Recomputation(
            before=self._before,
            after=self._after,
            heads=self._heads,
            groups=self._attention,
            overlap=self._memory.overlap_groups,
            keep_attention=self._keeps_attention,
            offloader=offloader,
            tiles=Tiles(len(x), self._memory.tile_tokens, self._tp.size),
            rotary=rotary,
            plan=plan,
        )
        return recomputation(x, (before, after))

    def _project(self, tokens: list[Tensor], weights: BeforeWeights, group: Attention) -> list[Tensor]:
        if group.heads != self._heads:
            weights = weights.for_heads(group.heads, self._heads, self._head_size)
        return self._before(tokens, weights)

    def _weights(self) -> tuple[BeforeWeights, AfterWeights]:
        attention, mlp = self.self_attn, self.mlp
        before = BeforeWeights(
            self.input_layernorm.local(),
            *(linear.local() for linear in (attention.q_proj, attention.k_proj, attention.v_proj)),
            q_norm=attention.q_norm.local() if attention.q_norm else None,
            k_norm=attention.k_norm.local() if attention.k_norm else None,
        )
        after = AfterWeights(
            attention.o_proj.local(),
            self.post_attention_layernorm.local(),
            *(linear.local() for linear in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)),
        )
        return before, after


def head_group_count(architecture: Architecture, execution: Execution, layer: int = 0) -> int:
    memory, layout = execution.memory, execution.groups.layout
    asked = memory.head_groups if layer < memory.recompute_layers else execution.sp_overlap
    return group_count(asked, architecture.num_attention_heads, layout.tp, layout.sp)
