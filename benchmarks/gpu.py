"""Tokens a second, MFU and memory on local GPUs in bf16, beside Transformers with FSDP2: a sequence a GPU."""

import argparse

import torch

from ithaca.engine.config.load import load_config
from ithaca.engine.flops import step_flops
from ithaca.engine.watch.hardware import peak_flops
from ithaca.models.architecture import attended_pairs
from ithaca.models.hf_config import to_hf_config

from .measure import OutOfMemory, measure


def compare(preset: str, layers: int, lengths: list[int], gpus: int) -> None:
    model = load_config(preset, [f"model.num_hidden_layers={layers}"]).model
    name = torch.cuda.get_device_name()
    peak = peak_flops(name, "bf16")
    print(f"{preset} cut to {layers} layers, {gpus} × {name}, torch {torch.__version__}\n")
    print("| Length | Contender | Tokens/s a GPU | MFU | Peak GiB | First loss |\n|---|---|---|---|---|---|")
    contenders = [
        "ithaca --set memory.mode=fastest",
        "hf-fsdp2",
        "ithaca --set memory.mode=lean",
        "hf-fsdp2 --checkpointing",
    ]
    for length in lengths:
        pairs = sum(attended_pairs(length, model.window(layer)) for layer in range(layers))
        shape = f"--seq-len {length} --global-batch {gpus} --device cuda --dtype bf16 --compile"
        for contender in contenders:
            try:
                result = measure(to_hf_config(model, "fp32"), f"{contender} {shape}".split(), gpus)
            except OutOfMemory:
                print(f"| {length:,} | `{contender}` | out of memory | | | |", flush=True)
                continue
            rate = result["tokens_per_s"] / gpus
            mfu = f"{rate * step_flops(model, length, pairs) / length / peak:.1%}" if peak else ""
            figures = f"{rate:,.0f} | {mfu} | {result['peak_memory_bytes'] / 2**30:.1f} | {result['losses'][0]:.4f}"
            print(f"| {length:,} | `{contender}` | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="qwen3-4b")
    parser.add_argument("--layers", type=int, default=8, help="so that the model fits one GPU")
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 32768, 131072])
    parser.add_argument("--gpus", type=int, default=torch.cuda.device_count())
    args = parser.parse_args()
    if torch.cuda.is_available():
        compare(args.preset, args.layers, args.lengths, args.gpus)
    else:
        print("Skipped: torch sees no GPU.")
