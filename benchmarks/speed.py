"""Tokens a second on two CPU ranks, beside Transformers, DeepSpeed, megatron-core and TRL.

A work's contenders start once and take one untimed step. Then they take turns step by step, and each ratio is taken
within a round, because a shared machine's speed drifts.
All stay in memory meanwhile: about 15 GiB for `short`.
"""

import argparse
import shlex
import sys
from contextlib import ExitStack
from statistics import median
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
EXPERTS = MODEL | {"model_type": "qwen3_moe", "vocab_size": 8192, "hidden_size": 384, "head_dim": 48}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192, "norm_topk_prob": True}
# It is Qwen3.5-9B with an eighth of the width and of the heads, which keep their size, and with one period of layers.
HYBRID = {"model_type": "qwen3_5_text", "vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536}
HYBRID |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
TILED_LOSS = "--zero-stage 1 --tiled-loss --loss-tile 512"
ULYSSES = f"deepspeed-ulysses {TILED_LOSS}"
MASKED = "--attention by_document"
SAME_LOSS = 1e-5  # fp32 resolves 1e-6 of a loss near 10
Steps = list[dict[str, float]]


class Entrants(NamedTuple):
    ithaca: str  # What it does not set has its default.
    best: tuple[str, ...]  # These are the peers to beat, each at the best settings found for it.
    others: tuple[str, ...]


DP2 = Entrants(
    "ithaca --compile",
    ("hf-ddp --compile",),
    ("hf-ddp --compile --micro-batch 2", "hf-fsdp2 --compile", f"deepspeed-zero --compile {TILED_LOSS}", "megatron-tp"),
)
LEAN_SP2 = Entrants(
    "ithaca --compile --set parallel.sp=2 --set memory.mode=lean",
    (f"{ULYSSES} --checkpointing --compile",),
    (f"{ULYSSES} --checkpointing",),
)
PACKED_SP2 = Entrants(
    "ithaca --compile --set parallel.sp=2",
    (f"{ULYSSES} {MASKED} --compile", f"hf-ddp {MASKED} --compile"),
    (f"{ULYSSES} {MASKED}", f"hf-ddp {MASKED} --compile --tiled-loss --loss-tile 1024"),
)
# TRL's head skips the tokens without a target only on a GPU, so the first of these has that turned on.
TUNING = Entrants(
    "ithaca --compile",
    (f"trl {MASKED} --compile --learned-only",),
    (f"trl {MASKED} --compile", "trl", f"hf-ddp {MASKED} --compile --tiled-loss --loss-tile 1024 --learned-only"),
)
# Transformers computes no balance loss by default, so neither side does.
EP2 = Entrants(
    "ithaca --compile --micro-batch 2 --set parallel.ep=2 --set moe.aux_loss=0",
    ("hf-ddp --micro-batch 2 --compile", "hf-fsdp2 --micro-batch 2 --compile"),
    ("hf-ddp --micro-batch 2", "hf-ddp --micro-batch 2 --experts eager"),
)
# Transformers takes 5 GiB a rank here, so one such peer is all that fits beside the others.
LINEAR = Entrants("ithaca --compile", ("hf-ddp --compile",), ())


class Work(NamedTuple):
    model: dict[str, Any]
    sequences: int
    length: int
    corpus: str
    entrants: Entrants
    aim: float
    compared_steps: int | None = None  # Once rounding has moved a token to another expert, two runs drift apart.

    def __str__(self) -> str:
        return f"{self.sequences} × {self.length:,} tokens, {self.corpus}, hidden {self.model['hidden_size']}"

    def arguments(self, contender: str) -> list[str]:
        shape = f"--seq-len {self.length} --global-batch {self.sequences} --corpus {self.corpus}"
        return shlex.split(f"{contender} {shape}")


WORKS = {
    "short": Work(MODEL, 8, 1024, "uniform", DP2, 1.15),
    "long": Work(MODEL, 1, 8192, "uniform", LEAN_SP2, 1.3),
    "wide-short": Work(WIDE, 4, 1024, "uniform", DP2, 1.1),
    "wide-long": Work(WIDE, 1, 4096, "uniform", LEAN_SP2, 1.2),
    "packed": Work(MODEL, 2, 8192, "skewed", PACKED_SP2, 1.3),  # DDP needs a sequence for each rank.
    "conversations": Work(MODEL, 8, 1024, "conversations", TUNING, 1.3),
    "experts": Work(EXPERTS, 4, 1024, "uniform", EP2, 1.2, compared_steps=3),
    "hybrid": Work(HYBRID, 2, 8192, "uniform", LINEAR, 1.5),
}


class Result(NamedTuple):
    steps: dict[str, Steps]  # of each contender, the untimed one too
    rates: dict[str, list[float]]  # its tokens a second in each round
    roofs: list[dict[str, float]]

    def loss_gaps(self, name: str) -> list[float]:
        ours = next(iter(self.steps.values()))
        return [abs(a["loss"] - b["loss"]) for a, b in zip(ours, self.steps[name], strict=True)]

    def agrees(self, name: str, steps: int | None = None) -> bool:
        return name in self.steps and all(gap <= SAME_LOSS for gap in self.loss_gaps(name)[:steps])


def run(work: Work, contenders: list[str], rounds: int, steps_a_round: int) -> Result:
    """Ithaca is the first of the contenders."""
    with ExitStack() as stack:
        running, result = {}, Result({}, {}, [])
        for name in contenders:
            print(f"{work}: starting {name}", file=sys.stderr, flush=True)
            contender = stack.enter_context(measure.start(work.model, work.arguments(name)))
            try:
                result.steps[name], result.rates[name], running[name] = [contender.ask()], [], contender
            except Crashed as error:
                if name == contenders[0]:
                    raise
                print(error, file=sys.stderr)
        roof = stack.enter_context(roofline.start(work.model, work.corpus, work.sequences, work.length, steps_a_round))
        order = list(running)
        for _ in range(rounds):
            result.roofs.append(roof.ask())
            for _ in range(steps_a_round):
                for name in order:
                    result.steps[name].append(running[name].ask())
                order.reverse()  # so that a steady drift favours none
            for name in order:
                steps = result.steps[name][-steps_a_round:]
                result.rates[name].append(sum(s["tokens"] for s in steps) / sum(s["seconds"] for s in steps))
    return result


def report(work: Work, contenders: list[str], result: Result) -> None:
    ours = contenders[0]
    leads = {
        name: [own / other for own, other in zip(result.rates[ours], rates, strict=True)]
        for name, rates in result.rates.items()
    }
    columns = "Contender", "Tokens/s", "Of the roofline", "Ithaca's lead", "Peak MiB (imports)", "Loss differs by"
    print(f"\n### {work}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in contenders:
        if not (steps := result.steps.get(name)):
            print(f"| `{name}` | failed | | | | |")
            continue
        rates, lead = result.rates[name], leads[name]
        cells = [
            f"`{name}`",
            f"{median(rates):,.0f}",
            f"{median(rate / roof['tokens_per_s'] for rate, roof in zip(rates, result.roofs, strict=True)):.0%}",
            f"{median(lead):.2f}× ({min(lead):.2f} to {max(lead):.2f})" * (name != ours),
            f"{steps[-1]['peak_memory_bytes'] / 2**20:,.0f} ({steps[-1]['import_bytes'] / 2**20:,.0f})",
            f"{max(result.loss_gaps(name)):.0e}" * (name != ours),
        ]
        print(f"| {' | '.join(cells)} |")
    print(f"\n{roofline.describe({key: median(each[key] for each in result.roofs) for key in result.roofs[0]})}")
    if peers := [name for name in leads if not name.startswith("ithaca")]:
        best = min(peers, key=lambda name: median(leads[name]))
        memory = result.steps[ours][-1]["peak_memory_bytes"] / result.steps[best][-1]["peak_memory_bytes"]
        lead = f"{median(leads[best]):.2f}× in {memory:.2f} of its memory"
        print(f"Against the best peer, `{best}`: {lead}. The aim is {work.aim}×.")
    print(end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=WORKS, default=list(WORKS), help="the works")
    add("--best", action="store_true", help="only the peers to beat, at their best settings")
    add("--peers", nargs="*", metavar="TEXT", help="only the peers whose command has one of these texts")
    add("--also", action="append", default=[], metavar="COMMAND", help="a further contender, such as 'hf-ddp'")
    add("--rounds", type=int, default=3, help="0 takes only the untimed step, which fills the compiler's cache")
    add("--steps", type=int, default=1, help="timed steps a round")
    args, unsound = parser.parse_args(), []
    if args.rounds < 0 or args.steps < 1:
        parser.error("--rounds must be at least 0, and --steps at least 1")
    for work in (WORKS[name] for name in args.only):
        ours, best, others = work.entrants
        peers = best if args.best else best + others
        peers = [name for name in peers if args.peers is None or any(text in name for text in args.peers)]
        contenders = list(dict.fromkeys([ours, *peers, *args.also]))
        result = run(work, contenders, args.rounds, args.steps)
        if args.rounds:
            report(work, contenders, result)
        unsound += [f"`{name}` on {work}" for name in contenders if not result.agrees(name, work.compared_steps)]
    if unsound:
        sys.exit(f"These failed, or their losses differ by more than {SAME_LOSS:g}: {'; '.join(unsound)}")


if __name__ == "__main__":
    main()
