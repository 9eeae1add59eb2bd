"""Qwen3-MoE: Qwen3's attention, and softmax-routed experts in all or some of the layers."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from ..ffn.experts import Balance, Experts
from ..mixture import ExpertCount, Mixture, renamed
from ..settings import Size, register
from ..spec import Layer


@register("qwen3_moe")
class Qwen3Moe(Mixture):
    num_experts: ExpertCount = 128
    """Qwen's families: the experts in a layer."""
    moe_intermediate_size: Size = 768
    """Most families with experts: the width of an expert. `intermediate_size` is that of the dense layers."""
    norm_topk_prob: bool = True
    """Most families with experts: divide the weights of a token's experts by their sum."""
    decoder_sparse_step: PositiveInt = 1
    """`qwen3_moe`, `qwen3_next`: one layer in this many has experts."""
    mlp_only_layers: list[NonNegativeInt] = []
    """`qwen3_moe`, `qwen3_next`: these layers are dense too, counted from 0."""
    router_aux_loss_coef: float = 0.001
    """Softmax routers: only copied into exports. Training uses `moe.aux_loss`, which has another scale."""

    def layer(self, index: int) -> Layer:
        is_dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
        ffn = self.mlp() if is_dense else self.experts()
        return Layer(mixer=self.attention(index, qk_norm=self.norm), ffn=ffn, norm=self.norm)

    def experts(self) -> Experts:
        return self.routed(self.num_experts, self.moe_intermediate_size, normalises=self.norm_topk_prob)

    default_balance = Balance(aux_loss=0.01)
    hf_defaults = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
    hf_defaults |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768}
    hf_defaults |= {"attention_bias": False, "sliding_window": 4096, "norm_topk_prob": False}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        fields = super().from_hf(renamed(given, "num_local_experts", "num_experts"))
        window = fields["sliding_window"] if given.get("use_sliding_window") else None
        return fields | {"sliding_window": window, "mlp_only_layers": fields["mlp_only_layers"] or []}

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {"sliding_window": self.window(0), "use_sliding_window": bool(self.window(0))}
