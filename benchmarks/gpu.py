"""Tokens a second, MFU and memory on this node's GPUs in bf16, beside Transformers with FSDP2 and megatron-core.

A step has one sequence for each GPU. A peer saves memory only where it otherwise runs out: Transformers first takes its
loss in tiles, and then recomputes its blocks, as megatron-core does.
"""

import argparse
import shlex
import sys
from importlib.util import find_spec
from typing import Any

import torch

from ithaca.engine.config.load import load_config
from ithaca.engine.config.schema import Config
from ithaca.engine.plan.flops import document_flops, parameter_count
from ithaca.engine.watch.hardware import peak_flops
from ithaca.models.architecture import Architecture
from ithaca.models.hf_config import to_hf_config
from ithaca.parallel_state.errors import Refusal

from .measure import measure
from .ranks import Crashed, OutOfMemory

STATE_BYTES, STATE_SHARE = 18, 0.5  # of a parameter, with its bf16 copy; and the share of all memory that this may fill
AIMS = {"hf-fsdp2": "aim 1.25×", "megatron-te": "aim above 1×"}
MFU_AIM = "aim 55% on an H100"
LOSS_TILE = 4096  # as Ithaca's on a GPU


def cut_to_fit(model: Architecture, memory_bytes: float, layers: int | None) -> Architecture:
    """The model with that many layers; by default with as many as leave half of the memory for activations."""

    def cut(count: int) -> Architecture:
        kinds = model.layer_types and model.layer_types[:count]
        return model.model_copy(update={"num_hidden_layers": count, "layer_types": kinds})

    options = (cut(count) for count in range(min(layers or 2**20, model.num_hidden_layers), 0, -1))
    most_parameters = STATE_SHARE * memory_bytes / STATE_BYTES
    return next((each for each in options if layers or parameter_count(each.spec) <= most_parameters), cut(1))


def overrides(args: argparse.Namespace) -> list[str]:
    kernels = f"kernels.attention={args.attention}", f"kernels.fp8={args.fp8}"
    return [*kernels, f"parallel.sp={args.sp}", f"parallel.sp_overlap={args.sp_overlap}", *args.set]


def flops_a_token(config: Config, length: int) -> float:
    """In one document of this length."""
    return document_flops(config, length) / length


def transformers_settings(compiled: bool) -> list[str]:
    """The fastest first. The logits of 128K tokens and their gradient fill a GPU by themselves, hence the tiles."""
    tiles = f" --tiled-loss --loss-tile {LOSS_TILE}"
    return ["hf-fsdp2" + " --compile" * compiled + saving for saving in ("", tiles, f"{tiles} --checkpointing")]


def described(setting: str) -> str:
    words = {"--checkpointing": ", recomputing", "--tiled-loss": ", loss in tiles"}
    return setting.split()[0] + "".join(text for flag, text in words.items() if flag in setting)


def contenders(args: argparse.Namespace) -> dict[str, list[str]]:
    """Each one's settings, the fastest first. Ithaca chooses its own savings."""
    on_gpu = args.device == "cuda"
    ithaca = "ithaca" + " --compile" * on_gpu + "".join(f" --set {shlex.quote(key)}" for key in overrides(args))
    found = {"ithaca": [ithaca], "hf-fsdp2": transformers_settings(on_gpu)}
    if on_gpu and find_spec("megatron") and find_spec("transformer_engine"):
        megatron = f"megatron-te --context-parallel {args.sp}" + " --fp8" * (args.fp8 != "off")
        found["megatron-te"] = [megatron, f"{megatron} --checkpointing"]
    return found


def best_that_fits(
    model: Architecture, settings: list[str], length: int, sequences: int, ranks: int, steps: int, device: str
) -> Any:
    """The figures, or why there are none. Settings that run out of memory leave the list, as lengths only grow."""
    dtype = "bf16" if device == "cuda" else "fp32"
    shape = f"--seq-len {length} --global-batch {sequences} --device {device} --dtype {dtype}"
    while settings:
        try:
            return measure(to_hf_config(model, "fp32"), shlex.split(f"{settings[0]} {shape}"), ranks, steps)
        except OutOfMemory:
            print(f"Out of memory at {length:,} tokens: {described(settings.pop(0))}", file=sys.stderr)
        except Crashed as error:
            print(error, file=sys.stderr)
            return "failed"
    return "out of memory"


def compare(config: Config, peak: float | None, args: argparse.Namespace) -> bool:
    """Print a model's table. False if a contender failed for another reason than memory."""
    columns = "Length", "Contender", "Tokens/s a GPU", f"MFU ({MFU_AIM})", "Peak GiB", "First loss", "Ithaca's lead"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    model, entrants, sound = config.model, contenders(args), True
    for length in sorted(args.lengths):
        ours = None
        for name, settings in entrants.items():
            result = best_that_fits(model, settings, length, args.gpus, args.gpus, 1 + args.steps, args.device)
            if isinstance(result, str):
                sound &= result != "failed"
                print(f"| {length:,} | {name} | {result} | | | | |", flush=True)
                continue
            rate = result["tokens_per_s"] / args.gpus
            ours = rate if name == "ithaca" else ours
            cells = [
                f"{length:,}",
                described(settings[0]),
                f"{rate:,.0f}",
                f"{rate * flops_a_token(config, length) / peak:.1%}" if peak else "",
                f"{result['peak_memory_bytes'] / 2**30:.1f}",
                f"{result['losses'][0]:.4f}",
                f"{ours / rate:.2f}× ({AIMS[name]})" if ours and name in AIMS else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=["qwen3-4b", "llama3.1-8b"], metavar="CONFIG", help="presets or files")
    add("--lengths", type=int, nargs="+", default=[8192, 16384, 32768, 65536, 131072])
    add("--layers", type=int, help="default: all, or as many as fit these GPUs")
    add("--gpus", type=int, default=torch.cuda.device_count() or 1)
    add("--sp", type=int, default=1, help="Ithaca's parallel.sp, and Megatron's context parallelism")
    add("--sp-overlap", type=int, default=1, help="parallel.sp_overlap")
    add("--attention", default="auto", help="kernels.attention")
    add("--fp8", default="off", help="kernels.fp8; Megatron then uses FP8 too. MFU stays a share of the bf16 peak")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a further override for Ithaca")
    add("--steps", type=int, default=3, help="timed steps, after one that is not")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a dry run in fp32, for --models tiny")
    args = parser.parse_args()
    name, memory = "CPU", float("inf")
    if args.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("Nothing was measured: torch sees no GPU. --device cpu --models tiny is a dry run.")
        if not 1 <= args.gpus <= torch.cuda.device_count():
            parser.error(f"--gpus {args.gpus} must be from 1 to the {torch.cuda.device_count()} that torch sees")
        name, memory = torch.cuda.get_device_name(), torch.cuda.get_device_properties(0).total_memory * args.gpus
    try:
        configs = [load_config(source, overrides(args)) for source in args.models]
        configs[0].parallel.layout(args.gpus)
    except Refusal as refusal:
        parser.error(str(refusal))
    print(
        f"{args.gpus} × {name}, torch {torch.__version__}, kernels.attention={args.attention}, kernels.fp8={args.fp8}"
    )
    if "megatron-te" not in contenders(args):
        print("Without megatron-core: it needs a GPU, and Transformer Engine installed beside it.")
    sound = True
    for source, config in zip(args.models, configs, strict=True):
        model = cut_to_fit(config.model, memory, args.layers)
        print(f"\n### {source}, {model.num_hidden_layers} of its {config.model.num_hidden_layers} layers\n")
        sound &= compare(config.model_copy(update={"model": model}), peak_flops(name, "bf16"), args)
    if not sound:
        sys.exit("A contender failed; its output is above.")


if __name__ == "__main__":
    main()
