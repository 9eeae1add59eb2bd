"""With `eval.milestones=chained`, the keeper queues a job whenever the run has saved a milestone.

`ithaca submit` writes that job's script. It scores every milestone that lacks scores, and such jobs take turns, so
one that fails or runs out of time leaves its work to the next.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...parallel_state.errors import Failure, Refusal
from ..config.schema import Config
from ..evaluation.milestones import lacks_scores, saved_milestones
from . import commands

LOOK_EVERY_S = 10


def script_beside(frozen_config: Path, stage: str) -> Path:
    return frozen_config.with_name(".".join(filter(None, [frozen_config.stem, stage, "eval.sbatch"])))


class ScoringJobs:
    """`runs` has the config of each stage that the job trains, by its name. A run without stages has none."""

    def __init__(self, frozen_config: Path, runs: dict[str, Config]) -> None:
        chained = {stage: config for stage, config in runs.items() if config.eval.milestones == "chained"}
        self._runs = {script_beside(frozen_config, stage): config for stage, config in chained.items()}
        self._seen: dict[Path, set[int]] = {script: set() for script in self._runs}
        self._lock, self._warning = threading.Lock(), ""
        if not all(script.is_file() for script in self._runs):
            raise Refusal(
                "eval.milestones=chained needs the script that `ithaca submit` writes for its jobs. "
                "Submit the run with that, or set eval.milestones=in_job."
            )

    @contextmanager
    def watching(self, say: Callable[[str], None]) -> Iterator[None]:
        """A slow bucket or controller must not hold up the keeper's signals, so a thread does the looking."""

        def watch() -> None:
            while not done.wait(LOOK_EVERY_S):
                self.look(say)

        done = threading.Event()
        threading.Thread(target=watch, name="milestones", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def look(self, say: Callable[[str], None]) -> None:
        with self._lock:
            for script, config in self._runs.items():
                try:
                    steps = set(saved_milestones(config))
                    new = [step for step in sorted(steps - self._seen[script]) if lacks_scores(config, step)]
                    if new and not any(job.waits and job.command == str(script) for job in commands.own_jobs()):
                        say(f"job {commands.sbatch(str(script))} scores step {', '.join(map(str, new))}")
                    self._seen[script] = steps
                except (Failure, OSError) as error:  # The next look tries again, and says nothing that is not new.
                    warning = f"warning: no job is queued yet to score {config.run.dir}: {error}"
                    if warning != self._warning:
                        say(warning)
                    self._warning = warning
