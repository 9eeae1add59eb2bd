"""Tiny models of the dense families that differ most from a Llama."""

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA = {"model_type": "gemma3_text", "sliding_window": 6, "sliding_window_pattern": 2, "tie_word_embeddings": True}
GEMMA |= {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "pad_token_id": 0}
GEMMA |= {"query_pre_attn_scalar": 11, "final_logit_softcapping": 3.0}
OLMO2 = {"model_type": "olmo2"}
OLMO3 = {"model_type": "olmo3", "num_hidden_layers": 4, "sliding_window": 6, "rope_scaling": YARN}
SMOLLM3 = {"model_type": "smollm3", "num_hidden_layers": 4, "tie_word_embeddings": True}
EXAONE = {"model_type": "exaone4", "num_hidden_layers": 4, "sliding_window": 6}
MODELS = {model["model_type"]: model for model in (GEMMA, OLMO2, OLMO3, SMOLLM3, EXAONE)}
SHARED_KV = {"num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": True}  # Two tp ranks read one.
