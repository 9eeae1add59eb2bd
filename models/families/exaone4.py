"""EXAONE 4: norms after each sublayer, normalised Q and K, and no positions in a hybrid's global layers."""

from typing import Annotated

from pydantic import NonNegativeInt, StringConstraints

from ..architecture import Architecture
from ..settings import register
from ..spec import Layer, Norms


@register("exaone4")
class Exaone4(Architecture):
    sliding_window_pattern: NonNegativeInt | Annotated[str, StringConstraints(pattern="^[LG]+$")] | None = 4
    """Without `layer_types`, one layer in this many is global. The default is the family's. `exaone4` also takes a
    cycle of local and global layers, such as `LLLG`."""

    def slides_by_default(self, index: int) -> bool:
        if isinstance(pattern := self.sliding_window_pattern, str):
            return pattern[index % len(pattern)] == "L"
        return bool(pattern and (index + 1) % pattern)

    def layer(self, index: int) -> Layer:
        is_global_in_hybrid = self.sliding_window and not self.window(index)
        return Layer(
            mixer=self.attention(index, qk_norm=self.norm, rope=None if is_global_in_hybrid else self.rope),
            ffn=self.mlp(),
            norm=self.norm,
            mixer_norms=Norms(after="post_attention_layernorm"),
            ffn_norms=Norms(after="post_feedforward_layernorm"),
        )

    hf_defaults = {"vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 32}
    hf_defaults |= {"num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 2048}
    hf_defaults |= {"rms_norm_eps": 1e-5, "bos_token_id": 0, "eos_token_id": 2}
    hf_defaults |= {"sliding_window": 4096, "layer_types": None}
