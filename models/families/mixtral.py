"""Mixtral: a Mistral whose MLP is a few wide, softmax-routed experts."""

from typing import Any

from ..ffn.experts import Experts
from ..hf_tensors import WeightPart, by_expert
from ..mixture import ExpertCount, SoftmaxRouted, renamed
from ..settings import register


@register("mixtral")
class Mixtral(SoftmaxRouted):
    num_local_experts: ExpertCount = 8
    """`mixtral`, `gpt_oss`: the experts in a layer. Each is `intermediate_size` wide."""
    num_experts_per_tok: ExpertCount = 2

    def experts(self) -> Experts:
        return self.routed(self.num_local_experts, self.intermediate_size)

    hf_defaults = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    hf_defaults |= {"num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    hf_defaults |= {"sliding_window": None, "bos_token_id": 1, "eos_token_id": 2}

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        return super().from_hf(renamed(given, "num_experts", "num_local_experts"))

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {"sliding_window": self.window(0)}

    def hf_tensors(self, weight: WeightPart) -> dict[str, WeightPart]:
        tensors = by_expert(weight, linears=("w1", "w3", "w2"))
        return {name.replace(".mlp.", ".block_sparse_moe."): part for name, part in tensors.items()}
