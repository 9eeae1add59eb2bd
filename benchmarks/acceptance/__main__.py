"""Checks Ithaca on this machine's GPU within ten minutes, and writes a report as it goes. See docs/doctor.md."""

import argparse
import math
import signal
import sys
import tempfile
import threading
import time
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from .checks import CHECKS
from .machine import Unusable, environment, probe
from .report import Report
from .runner import Check, Runner

MINUTES = {"cuda": 10, "cpu": 60}
PROBE_S, MARGIN_S = 60, 15  # at ten minutes; the margin is for ending the last processes and removing their files


def main() -> None:
    started, parser = time.monotonic(), argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("--device", choices=MINUTES, default="cuda", help="cpu is a dry run of every check at small sizes")
    add("--output", type=Path, metavar="DIR", help="a new or empty folder; default: runs/acceptance-DATE-TIME")
    add("--only", nargs="+", default=["*"], metavar="CHECK", help="names or patterns, such as kernels 'verify-*'")
    add("--minutes", type=float, help="the limit, with which all allowances scale; default: 10, or 60 on a CPU")
    args = parser.parse_args()
    minutes = MINUTES[args.device] if args.minutes is None else args.minutes
    if not 0 < minutes < math.inf:
        parser.error(f"--minutes {minutes:g} must be above 0 and finite")
    scale = minutes / MINUTES["cuda"]
    checks, output = _chosen(args.only, scale, parser), _empty_folder(args.output, parser)

    interrupt = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: interrupt.set())
    report = Report(output, [check.name for check in checks], 60 * minutes)
    print(f"Writing {output / 'report.md'}", flush=True)
    with tempfile.TemporaryDirectory(prefix="ithaca-acceptance-", ignore_cleanup_errors=True) as folder:
        scratch, env = Path(folder), environment(Path(folder))
        try:
            machine = probe(args.device, scratch, env, output / "machine.log", PROBE_S * scale)
        except Unusable as error:
            report.give_up(str(error))
        else:
            report.describe(machine)
            Runner(
                machine=machine,
                environment=env,
                scratch=scratch,
                output=output,
                deadline=started + 60 * minutes - MARGIN_S * scale,
                on_change=report.update,
                interrupted=interrupt.is_set,
            ).run(checks)
    print(f"\n{report.verdict()}\nThe report and the logs are in {output}")
    sys.exit(0 if report.passed else 1)


def _chosen(patterns: list[str], scale: float, parser: argparse.ArgumentParser) -> list[Check]:
    for pattern in patterns:
        if not any(fnmatch(check.name, pattern) for check in CHECKS):
            parser.error(f"--only {pattern} matches none of {', '.join(check.name for check in CHECKS)}")
    chosen = [check for check in CHECKS if any(fnmatch(check.name, pattern) for pattern in patterns)]
    return [replace(c, allowance_s=c.allowance_s * scale, reserved_s=c.reserved_s * scale) for c in chosen]


def _empty_folder(given: Path | None, parser: argparse.ArgumentParser) -> Path:
    """An earlier test's logs must not pass for this one's."""
    folder = (given or Path("runs", time.strftime("acceptance-%Y%m%d-%H%M%S"))).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            parser.error(f"--output {folder} is not empty; choose another folder")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        parser.error(f"--output {folder} cannot be written: {error.strerror}")
    return folder


if __name__ == "__main__":
    main()
