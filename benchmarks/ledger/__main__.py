"""What one rank's compiled step would do on an H100, by cause. It needs no GPU, no data and no weights."""

import argparse
import json
import sys
import tempfile

from pydantic import TypeAdapter

from ithaca.engine.config.load import load_config
from ithaca.engine.config.numbers import Length
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.resolve import cluster_for
from ithaca.parallel_state.errors import Failure, Refusal


def length(text: str) -> int:
    """Reads a length as a config does: `2K` is 2,048."""
    return TypeAdapter(Length).validate_python(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make ledger ARGS=", description=__doc__)
    add = parser.add_argument
    add("config", help="a YAML file or a preset's name")
    add("overrides", nargs="*", default=[], metavar="key=value")
    add("--ranks", type=int, metavar="N", help="of the job; default: slurm.nodes × slurm.ranks_per_node")
    add("--rank", type=int, metavar="R", help="the one to trace; default: the first that has the head")
    add(
        "--document-tokens",
        type=length,
        metavar="N",
        help="cut each sample into documents this long; default: one",
    )
    add("--json", action="store_true", help="print one object instead of the table")
    args = parser.parse_intermixed_args()
    try:
        _show(args)
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(failure.exit_code)


def _show(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    ranks = config.slurm.ranks if args.ranks is None else args.ranks
    plan_for(config, cluster_for(config, ranks, "h100"))  # its refusals need no torch, and so come at once
    if args.rank is not None and not 0 <= args.rank < ranks:
        raise Refusal(f"--rank {args.rank} must be from 0 to {ranks - 1}, in a job of {ranks} ranks.")
    if args.document_tokens is not None and (args.document_tokens < 2 or not config.data.document_mask):
        raise Refusal("--document-tokens needs a length of at least 2, and data.document_mask=true.")
    if config.train.device == "cpu":
        raise Refusal("the ledger is of a step on an H100, and the config has train.device=cpu. Set train.device=cuda.")
    if config.run.share_gpus:
        raise Refusal("the ledger is of a rank that has a GPU to itself. Set run.share_gpus=false.")
    for key in "adam", "norm":
        if getattr(config.kernels, key) == "apex":
            raise Refusal(f"the ledger cannot trace apex's kernels. Set kernels.{key}=torch.")
    with tempfile.TemporaryDirectory(prefix="ithaca-ledger-") as cache:
        from tests.cuda import fake_h100

        fake_h100.install(cache)  # before the engine is imported
        from .ledger import ledger_of
        from .report import as_data, as_text

        ledger = ledger_of(config, ranks, args.rank, args.document_tokens)
    print(json.dumps(as_data(ledger)) if args.json else as_text(ledger))


if __name__ == "__main__":
    main()
