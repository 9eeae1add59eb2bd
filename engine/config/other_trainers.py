"""What users of other trainers type, and the answer: that Ithaca lacks the feature, or what it is called here.

The tables are asked only about a name that has been refused. A pattern matches whole words of it, and the first counts.
"""

import re

_FP16 = "fp16|float16|half"
_LACKING = {
    "dropout|drop_path|layerdrop|neftune": "Ithaca has no dropout, and adds no other noise",
    r"dpo|ipo|kto|orpo|cpo|simpo|preferences?|ref_model|(^|train\.)beta$": "Ithaca does not train on preferences",
    "rl|rlhf|grpo|ppo|rloo|rewards?|rollouts?|kl_coef": "Ithaca has no reinforcement learning, and no reward models",
    r"distill\w*|teacher|g?kd": "Ithaca has no distillation",
    r"vision|(?<!slurm\.)(?<!container_)images?|videos?|audio|multimodal|llava|vl": "Ithaca trains on text alone",
    "mtp|nextn|multi_token": "Ithaca has no multi-token prediction",
    "label_smoothing": "Ithaca has no label smoothing; a plugin can add a term to the loss",
    f"{_FP16}|loss_scal(e|ing)|grad_scaler": "Ithaca has no fp16, and so no loss scaling; bf16 needs none",
    r"dora|rslora|loftq|pissa|relora|loraplus|modules_to_save|lora\.bias": "Ithaca's adapters are plain LoRA or QLoRA",
    "ema|swa_start": "Ithaca keeps no average of the weights; `ithaca export --average N` averages checkpoints",
    "qat|gptq|awq|gguf|8_?bit|int8": "Ithaca has no such quantisation, only lora.quantize=nf4 and kernels.fp8",
    "offload_params?|nvme": "Ithaca offloads no weights, and nothing to a disk; see memory.offload_optimizer",
    "etp|expert_tensor_parallel": "Ithaca does not split an expert over tp; parallel.ep shares out whole ones",
    "capacity_factor": "no token is ever dropped, so experts have no capacity to set",
    "alibi|position_embedding_type": "Ithaca's positions are rotary",
    "fim|mlm": "Ithaca only predicts the next token; write any other task into the text",
    "mup": "Ithaca has no µP; optimizer.groups scales the rate of chosen weights",
    "early_stopping|load_best_model": "Ithaca has no early stopping; a loop in Python can call run.stop()",
    "mlflow|comet|neptune|clearml|report_to": "Ithaca logs only to metrics.jsonl, log.tensorboard and log.wandb",
    "push_to_hub|hub_model_id": "Ithaca uploads nothing; `ithaca export` writes a folder for the hub",
}

# An answer of one word is the key that means the same.
_KEYS = {
    "learning_rate$": "optimizer.lr",
    "(lr_)?scheduler(_type)?$|lr_decay_style": "optimizer.schedule",
    "max_grad_norm|max_norm|gradient_clipping": "optimizer.clip_grad",
    "beta[12]": "optimizer.betas",
    "adam_eps(ilon)?": "optimizer.eps",
    "warmup_(iters|ratio|fraction)": "the warm-up is a count: optimizer.warmup_steps or optimizer.warmup_tokens",
    "min_lr$": "optimizer.min_lr_ratio gives the last rate, as a share of optimizer.lr",
    r"(per_device_\w+|micro|local)_batch_size": "train.micro_batch",
    "rampup_batch_size": "train.batch_schedule",
    "batch_size": "train.global_batch",
    "accumulation|grad_accum": "accumulation follows from train.global_batch, train.micro_batch and the ranks",
    "max_steps|train_iters": "train.steps",
    "epochs?": "a run's length is train.steps or train.tokens; its start prints how many epochs that makes",
    "bf16|mixed_precision|torch_dtype": "train.dtype",
    r"loss\.z_loss": "train.z_loss",
    "num_layers|n_layers": "model.num_hidden_layers",
    "rope_parameters": "model.rope_scaling",
    "(top_k|topk)$": "model.num_experts_per_tok",
    "base_model|model_name_or_path": "model.hf",
    "moe_aux_loss_coeff|output_router_logits": "moe.aux_loss",
    "sequence_len(gth)?|seq_length|max_length|cutoff_len": "data.seq_len",
    "datasets?$|data_path": "data.train",
    "packing": "data.pack",
    "chat_template": "data.chat.template",
    "text_(field|column|key)": "raw text is read from the field `text`; `ithaca prepare --field` reads another",
    "train_on_inputs|(assistant|completion)_only_loss": "of a conversation, only the answers are ever learned",
    "expert_(model_)?parallel|ep_size": "parallel.ep",
    "tensor_(model_)?parallel|tp_size": "parallel.tp",
    "vpp?|virtual_pipeline": "parallel.pp_interleave",
    "pipeline_(model_)?parallel|pp_size": "parallel.pp",
    "cp|(context|sequence)_parallel": "the tokens are split by parallel.sp (Ulysses) and parallel.ring, and over tp",
    "dp|data_parallel": "dp is not set: it is what remains of the ranks after parallel.tp, parallel.sp and the rest",
    "[fh]sdp2?|zero|deepspeed|distributed_optimizer": "FSDP is always on; see memory.reshard and parallel.replicas",
    "(gradient|activation)_checkpoint(ing)?|recompute_granularity": "memory.mode=lean recomputes the activations",
    "attn_implementation|flash_attention|flash_attn": "kernels.attention",
    "float8": "kernels.fp8",
    "(?<!_)(r|lora_r|lora_rank)$": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.targets",
    "peft|adapter$|qlora|load_in_4bit": "lora.rank turns adapters on, and lora.quantize=nf4 makes that QLoRA",
    "eval_(steps|interval)": "eval.every",
    "save_(steps|interval)": "checkpoint.every",
    "save_total_limit|keep_latest_k": "checkpoint.keep",
    "resume": "a run resumes by itself from run.dir; model.init starts from another run's weights",
    "logging_steps|log_(interval|freq)": "log.every",
    "output_dir|dump_folder": "run.dir",
    r"slurm\.image|container_image": "slurm.container",
    "^stage$": "stages",
}

_VALUES = {
    "train.dtype": {"fp8|float8": "kernels.fp8 turns FP8 on"},
    "train.device": {"mps|xla|tpu|xpu|npu": "Ithaca runs only on CUDA and on CPUs"},
    "optimizer.name": {
        "adamw?(_torch|_hf|_apex)?(_fused)?$": "Ithaca's Adam is adamw, which is fused; kernels.adam chooses whose",
        "lion|sgd|adafactor|adagrad|lamb|shampoo|soap|sophia|8_?bit|paged": "Ithaca has no such optimizer of its own",
    },
    "optimizer.schedule": {
        "with_warmup": "every schedule warms up, for optimizer.warmup_steps",
        "warmup_stable_decay": "Ithaca calls it wsd",
        "with_min_lr": "optimizer.min_lr_ratio gives the last rate",
    },
    "kernels.attention": {r"flash_attention_\d|sdpa|eager": "auto chooses the fastest that is installed"},
    "kernels.fp8": {"true": "auto turns it on", "mxfp8|nvfp4|fp4|delayed": "Ithaca has no such recipe"},
    "lora.quantize": {"int4|4_?bit|true": "nf4 keeps the weights in 4 bits"},
    "model.model_type": {"mamba2?|rwkv|bert|t5": "Ithaca has no state-space models, and no encoders"},
}

_VERBS = {
    "serve|server|deploy|api": "Ithaca serves no model; give an `ithaca export` to a server, or try `ithaca generate`",
    "chat|infer|inference|predict": "`ithaca generate` continues a prompt",
    "pretrain|fine_?tune|tune|sft|q?lora|resume": "`ithaca train` pretrains, tunes and resumes",
    "convert|merge": "`ithaca export` writes other formats, and merges adapters",
    "preprocess|tokeni[sz]e": "`ithaca prepare` tokenises data",
    "quanti[sz]e|prune": "Ithaca compresses no model; give an `ithaca export` to a tool that does",
}


def about_key(key: str) -> str | None:
    answer = _look_up(key, _LACKING | _KEYS)
    return f"did you mean {answer}?" if answer and " " not in answer else answer


def about_value(key: str, value: object) -> str | None:
    return _look_up(str(value), _VALUES[key] | _LACKING) if key in _VALUES else None


def about_verb(verb: str) -> str | None:
    return _look_up(verb, _VERBS | _LACKING)


def _look_up(name: str, table: dict[str, str]) -> str | None:
    words = name[-200:].strip().lower().replace("-", "_")
    found = (answer for pattern, answer in table.items() if re.search(rf"(?<![^._])({pattern})(?![^._])", words))
    return next(found, None)
