"""What Gemma 3 and OLMo 3 share: most layers slide, and those have a plain RoPE of their own."""

from typing import Any

from pydantic import Field, PositiveInt

from ..architecture import Architecture
from ..hf_fields import FULL, SLIDING, Editable, read_rope
from ..mixers.softmax import SoftmaxAttention
from ..rope import Rope


class LocalGlobal(Architecture):
    sliding_window_pattern: PositiveInt = 6
    """Without `layer_types`, one layer in this many is global."""
    rope_local_base_freq: float = Field(default=10000.0, gt=1)
    """`gemma3_text`, `olmo3`: `rope_theta` for sliding layers, which are never scaled. In `olmo3`, 500,000."""

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def attention(self, index: int, **changes: Any) -> SoftmaxAttention:
        rope = Rope(self.head_size, self.rope_local_base_freq) if self.window(index) else self.rope
        return super().attention(index, **{"rope": rope} | changes)

    @classmethod
    def from_hf(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Transformers 5 has a RoPE for each type of layer. The flat keys of Transformers 4 are the full layers'."""
        by_type, flat = given.get("rope_parameters") or {}, given.get("rope_scaling") or {}
        if not (isinstance(by_type, dict) and by_type.keys() <= {FULL, SLIDING} and isinstance(flat, dict)):
            raise Editable(f"rope_parameters must have one object for {FULL} and one for {SLIDING}")
        full = {"rope_type": "default"} | _object(by_type, FULL) | flat
        if "type" in flat and "rope_type" not in flat and full["rope_type"] != flat["type"]:
            raise Editable("rope_scaling has `type`, which Transformers ignores in this family; call it rope_type")
        fields = super().from_hf(given | {"rope_parameters": full, "rope_scaling": None})
        local = read_rope({"rope_parameters": _object(by_type, SLIDING)}, fields["rope_local_base_freq"], None)
        if local["rope_scaling"]:
            raise Editable(f"rope_parameters scales the layers of {SLIDING}, and Ithaca scales only those of {FULL}")
        if fields["sliding_window"] is None and fields["layer_types"] is None:
            raise Editable("sliding_window is null, yet most layers slide; give a window, or layer_types")
        return fields | {"rope_local_base_freq": local["rope_theta"]}

    def to_hf(self) -> dict[str, Any]:
        config, local = super().to_hf(), {"rope_type": "default", "rope_theta": self.rope_local_base_freq}
        # Transformers wants a window even if no layer has one.
        window = self.sliding_window or config["max_position_embeddings"]
        return config | {"sliding_window": window, "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local}}


def _object(by_type: dict[str, Any], kind: str) -> dict[str, Any]:
    if not isinstance(rope := by_type.get(kind) or {}, dict):
        raise ValueError(f"rope_parameters.{kind} must be an object")
    return rope
