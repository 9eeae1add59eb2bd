"""Tokens a second on two CPU ranks, beside Transformers, DeepSpeed and megatron-core.

A work's contenders start once and take one untimed step. Then they take turns step by step, and each ratio is taken
within a round, because a shared machine's speed drifts.
All stay in memory meanwhile: about 15 GiB for `short`.
"""

import argparse
import shlex
import sys
from contextlib import ExitStack
from statistics import harmonic_mean, median
from typing import Any, NamedTuple

from . import measure, roofline
from .ranks import Crashed

MODEL = {
    "model_type": "llama",
    "vocab_size": 32768,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
}
# Three times as wide, with heads twice the size. Its time goes to the blocks, where the first model's goes to the head.
WIDE = MODEL | {
    "vocab_size": 8192,
    "hidden_size": 768,
    "intermediate_size": 2304,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
}
TILED_LOSS = "--zero-stage 1 --tiled-loss --loss-tile 512"
# Ithaca, then the peers at the best settings found for them.
DP2 = (
    "ithaca --compile --set memory.mode=fastest",
    "hf-ddp --compile",
    "hf-ddp --compile --micro-batch 2",
    "hf-fsdp2 --compile",
    f"deepspeed-zero --compile {TILED_LOSS}",
    "megatron-tp",
)
SP2 = (
    "ithaca --compile --set parallel.sp=2 --set memory.mode=lean",
    f"deepspeed-ulysses --checkpointing {TILED_LOSS}",
    f"deepspeed-ulysses --checkpointing --compile {TILED_LOSS}",
)
SAME_LOSS = 1e-5  # fp32 resolves 1e-6 of a loss near 10
Steps = list[dict[str, float]]


class Work(NamedTuple):
    model: dict[str, Any]
    sequences: int
    length: int
    contenders: tuple[str, ...]
    aim: float | None = None

    def __str__(self) -> str:
        return f"{self.sequences} × {self.length:,} tokens, hidden {self.model['hidden_size']}"


WORKS = {
    "short": Work(MODEL, 8, 1024, DP2, 1.15),
    "long": Work(MODEL, 1, 8192, SP2, 1.3),
    "wide-short": Work(WIDE, 4, 1024, DP2),
    "wide-long": Work(WIDE, 1, 4096, SP2),
}


class Result(NamedTuple):
    steps: dict[str, Steps]  # of each contender, the untimed one too
    rates: dict[str, list[float]]  # its tokens a second in each round
    roofs: list[dict[str, float]]


def run(work: Work, rounds: int, steps_a_round: int) -> Result:
    shape = ["--seq-len", str(work.length), "--global-batch", str(work.sequences)]
    with ExitStack() as stack:
        running, result = {}, Result({}, {}, [])
        for name in work.contenders:
            print(f"{work}: starting {name}", file=sys.stderr, flush=True)
            contender = stack.enter_context(measure.start(work.model, [*shlex.split(name), *shape]))
            try:
                result.steps[name], result.rates[name], running[name] = [contender.ask()], [], contender
            except Crashed as error:
                if name == work.contenders[0]:
                    raise
                print(error, file=sys.stderr)
        roof = stack.enter_context(roofline.start(work.model, work.length))
        order = list(running)
        for _ in range(rounds):
            result.roofs.append(roof.ask())
            for _ in range(steps_a_round):
                for name in order:
                    result.steps[name].append(running[name].ask())
                order.reverse()  # so that a steady drift favours none
            for name in order:
                steps = result.steps[name][-steps_a_round:]
                result.rates[name].append(harmonic_mean(step["tokens_per_s"] for step in steps))
    return result


def report(work: Work, result: Result) -> bool:
    """Print the work's table. True if every contender ran and gave Ithaca's losses."""
    ours, sound = work.contenders[0], len(result.steps) == len(work.contenders)
    roof = {key: median(each[key] for each in result.roofs) for key in result.roofs[0]}
    leads = {
        name: [own / other for own, other in zip(result.rates[ours], rates, strict=True)]
        for name, rates in result.rates.items()
    }
    columns = "Contender", "Tokens/s", "Of the roofline", "Ithaca's lead", "Peak MiB (imports)", "Loss differs by"
    print(f"\n### {work}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in work.contenders:
        if not (steps := result.steps.get(name)):
            print(f"| `{name}` | failed | | | | |")
            continue
        rate, lead = median(result.rates[name]), leads[name]
        gaps = [abs(a["loss"] - b["loss"]) for a, b in zip(result.steps[ours], steps, strict=True)]
        sound &= all(gap <= SAME_LOSS for gap in gaps)
        cells = [
            f"`{name}`",
            f"{rate:,.0f}",
            f"{rate / roof['tokens_per_s']:.0%}",
            f"{median(lead):.2f}× ({min(lead):.2f} to {max(lead):.2f})" * (name != ours),
            f"{steps[-1]['peak_memory_bytes'] / 2**20:,.0f} ({steps[-1]['import_bytes'] / 2**20:,.0f})",
            f"{max(gaps):.0e}" * (name != ours),
        ]
        print(f"| {' | '.join(cells)} |")
    print(f"\n{roofline.describe(roof)}")
    if peers := [name for name in leads if not name.startswith("ithaca")]:
        best = min(peers, key=lambda name: median(leads[name]))
        memory = result.steps[ours][-1]["peak_memory_bytes"] / result.steps[best][-1]["peak_memory_bytes"]
        aim = f" The aim is {work.aim}×." if work.aim else ""
        print(f"Against the best peer, `{best}`: {median(leads[best]):.2f}× in {memory:.2f} of its memory.{aim}")
    print(end="", flush=True)
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=WORKS, default=list(WORKS), help="the works")
    add("--peers", nargs="*", metavar="TEXT", help="only the peers whose command has one of these texts")
    add("--also", action="append", default=[], metavar="COMMAND", help="a further contender, such as 'hf-ddp'")
    add("--rounds", type=int, default=3, help="0 only starts each contender, which fills the compiler's cache")
    add("--steps", type=int, default=1, help="timed steps a round")
    args, unsound = parser.parse_args(), []
    for work in (WORKS[name] for name in args.only):
        ours, *peers = work.contenders
        peers = [name for name in peers if args.peers is None or any(text in name for text in args.peers)]
        work = work._replace(contenders=tuple(dict.fromkeys([ours, *peers, *args.also])))
        result = run(work, args.rounds, args.steps)
        if args.rounds and not report(work, result):
            unsound.append(str(work))
    if unsound:
        sys.exit(f"A contender failed, or its losses differ by more than {SAME_LOSS:g}, in: {'; '.join(unsound)}")


if __name__ == "__main__":
    main()
