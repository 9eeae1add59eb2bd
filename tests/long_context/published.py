"""Tiny models as Transformers saves them, in the forms in which they are published, and runs that tune them."""

import json

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.experts.test_formats import tensors_in
from tests.oracle import make_config

from .reference import hf_model, loud_weights

BLOCK = (5, 12)  # No side of a weight is a multiple of it, and no shard ends where a block does.
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}


def random_model(model):
    """The weights are drawn in Transformers' shapes, so that nothing here knows how Ithaca stores them."""
    config = make_config(model=model | {"vocab_size": 257, "eos_token_id": 256})
    built, weights = hf_model(config.model), loud_weights(config)
    built.load_state_dict({name: weights[name].view(x.shape) for name, x in built.state_dict().items()})
    return built.eval()


def publish(folder, model, fused=False, extra=()):
    random_model(model).save_pretrained(folder, save_original_format=not fused)
    add_tensors(folder, extra)


def publish_multimodal(folder, model, fused=False):
    text = random_model(model)
    config = transformers.AutoConfig.for_model(
        model["model_type"].removesuffix("_text"), text_config=text.config.to_dict(), vision_config=VISION
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder, save_original_format=not fused)
    add_tensors(folder, ["mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"])


def add_tensors(folder, names):
    rewrite(folder, tensors_in(folder) | {name: torch.ones(2) for name in names})


def rewrite(folder, tensors, **config):
    """Neighbours go into different files, as a weight and its scales may in a published model."""
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def quantise_to_fp8(folder, scale_dtype=torch.float32):
    """Gives the linears random codes and scales. Returns the tensors that Transformers makes of the files."""
    plain, packed, generator = tensors_in(folder), {}, torch.Generator().manual_seed(0)
    for name in [name for name, x in plain.items() if "proj" in name and x.dim() > 1 and "in_proj_b" not in name]:
        *experts, rows, columns = plain[name].shape
        codes = (100 * torch.randn(*experts, rows, columns, generator=generator)).clamp(-448, 448)
        whole = F.pad(codes, (0, -columns % BLOCK[1], 0, -rows % BLOCK[0]))  # Transformers takes no partial block.
        grid = whole.shape[-2] // BLOCK[0], whole.shape[-1] // BLOCK[1]
        scales = (0.0005 + 0.003 * torch.rand(*experts, *grid, generator=generator)).to(scale_dtype)
        packed |= {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        values = Fp8Dequantize(None)._dequantize_one(whole.to(torch.float8_e4m3fn), scales, torch.float32)
        plain[name] = values[..., :rows, :columns]
    stated = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    rewrite(folder, plain | packed, quantization_config=stated)
    return plain


def quantise_to_mxfp4(folder):
    """Gives the experts random codes and scales. Returns the tensors that Transformers makes of the files."""
    plain, packed, generator = tensors_in(folder), {}, torch.Generator().manual_seed(0)
    names = [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]
    for name in names:
        experts, inputs, outputs = plain[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    others = {name: x for name, x in plain.items() if name not in names}
    rewrite(folder, others | packed, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    return plain
