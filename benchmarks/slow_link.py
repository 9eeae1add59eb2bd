"""What `parallel.by_document` gains when two ranks at sp2 talk over a slow link.

Each rank runs in a network namespace that this command makes, and a veth pair joins the two. It needs no privileges,
and leaves the machine's own interfaces alone. Both settings take turns on the same documents, at each rate.
"""

import argparse
import itertools
import sys
from contextlib import ExitStack
from statistics import mean
from typing import NamedTuple

from . import measure
from .link import Link, Unavailable
from .ranks import Crashed
from .speed import MODEL, SAME_LOSS, WORKS

# Weights and gradients cross the link too. A small vocabulary makes them small beside the exchange, as at long context.
SMALL_HEAD = MODEL | {"vocab_size": 1024}
WORK = WORKS["packed"]._replace(model=SMALL_HEAD)
SETTINGS = "false", "true"


class Step(NamedTuple):
    seconds: float
    link_bytes: int
    loss: float


Steps = dict[tuple[int, str], list[Step]]  # Each rate and setting has a step for each round.


def run(link: Link, arguments: list[str], rates: list[int], rounds: int) -> Steps:
    steps: Steps = {key: [] for key in itertools.product(rates, SETTINGS)}
    with ExitStack() as stack:
        running, order = {}, list(SETTINGS)
        for setting in SETTINGS:
            print(f"{WORK}: starting parallel.by_document={setting}", file=sys.stderr, flush=True)
            command = [*arguments, "--repeat", str(len(rates)), "--set", f"parallel.by_document={setting}"]
            running[setting] = stack.enter_context(measure.start(WORK.model, command, wrappers=link.wrappers))
            running[setting].ask()
        for _ in range(rounds):
            for rate in rates:
                link.throttle(rate)
                for setting in order:
                    before, figures = link.sent_bytes(), running[setting].ask()
                    steps[rate, setting].append(Step(figures["seconds"], link.sent_bytes() - before, figures["loss"]))
            order.reverse()  # A steady drift then favours neither.
    return steps


def report(steps: Steps, rates: list[int]) -> bool:
    """Prints the table, and tells whether both settings gave the same losses."""
    columns = "Link, each way", "Seconds a step: off", "On", "Gain", "MB on the link: off", "On", "Loss differs by"
    print(
        f"\n### {WORK}, vocabulary {WORK.model['vocab_size']:,}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
    )
    sound = True
    for rate in rates:
        off, on = both = [steps[rate, setting] for setting in SETTINGS]
        gains = [a.seconds / b.seconds for a, b in zip(off, on, strict=True)]
        gaps = [abs(a.loss - b.loss) for a, b in zip(off, on, strict=True)]
        sound &= all(gap <= SAME_LOSS for gap in gaps)
        seconds = [mean(step.seconds for step in each) for each in both]
        cells = [
            f"{rate:,} Mbit/s" if rate else "Unthrottled",
            *(f"{each:.2f}" for each in seconds),
            f"{seconds[0] / seconds[1]:.2f}× ({min(gains):.2f} to {max(gains):.2f})",
            *(f"{mean(step.link_bytes for step in each) / 1e6:,.0f}" for each in both),
            f"{max(gaps):.0e}",
        ]
        print(f"| {' | '.join(cells)} |")
    print("\nThe gain is that of all rounds together. Each round has other documents, which widens its range.")
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rates", type=int, nargs="+", default=[0, 400, 100], metavar="MBIT", help="each way; 0 is unthrottled")
    add("--rounds", type=int, default=4, help="each has new documents; 0 only fills the compiler's cache")
    # With 2, a rank holds a sequence's worth of tokens, and under half of all tokens are exchanged. With 1, 80% are.
    add("--micro-batch", type=int, choices=[1, 2], default=2, help="sequences a forward pass")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an override, for both settings")
    args = parser.parse_args()
    if args.rounds < 0 or min(args.rates) < 0 or len(set(args.rates)) < len(args.rates):
        parser.error("--rounds and --rates must not be negative, and the rates must differ")
    try:
        with Link() as link:
            arguments = WORK.arguments(f"{WORK.entrants.ithaca} --micro-batch {args.micro_batch}")
            arguments += [f"--set={each}" for each in args.set]
            steps = run(link, arguments, args.rates, args.rounds)
    except (Unavailable, Crashed) as error:
        sys.exit(f"error: {error}")
    if args.rounds and not report(steps, args.rates):
        sys.exit(f"The losses differ by more than {SAME_LOSS:g}.")


if __name__ == "__main__":
    main()
