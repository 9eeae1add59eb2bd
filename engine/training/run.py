"""A run that a program steps through in a loop of its own. `docs/python.md` describes it."""

import difflib
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..config.schema import Config
from ..job.heartbeat import STOP_SIGNALS, CtrlC
from ..job.job import Job
from ..job.rendezvous import join_unsupervised
from ..plan.fit import check_installed
from ..watch.loggers import check_loggers
from ..watch.metrics_file import Metrics
from .hooks import Event, Hooks
from .loop import steps
from .state import RunState, open_run

MetricsHook = TypeVar("MetricsHook", bound=Callable[[Metrics], object])
PathHook = TypeVar("PathHook", bound=Callable[[Any], object])


class Run:
    """`with Run(config) as run: for metrics in run: ...`, on every rank. Leaving the block saves the last step.

    Without a `job`, it joins torchrun's ranks or the program's process group, or else trains in this process alone.
    """

    job: Job  # These three are set on entering.
    step: int  # It is the last one that was trained, before a resume too.
    shapes: dict[str, tuple[int, ...]]  # It has the whole weights that learn, by Hugging Face's names.

    def __init__(self, config: Config, job: Job | None = None) -> None:
        if not isinstance(config, Config):
            raise Refusal(f"Run takes a Config, not a {type(config).__name__}. Use load_config or config_from_dict.")
        self.config, self._given_job, self._hooks = config, job, Hooks()
        self._opened: RunState | None = None
        self._context, self._was_entered = self._open(), False
        self._row: Metrics = {}  # This will be logged for the step under way.
        self._metrics: Metrics = {}  # This is the program's copy of it.
        self._has_failed = self._is_stepping = False

    def __enter__(self) -> Self:
        if self._was_entered:
            raise Refusal("A Run can be entered once. Make another, which resumes from the last checkpoint.")
        self._was_entered = True
        self._context.__enter__()
        return self

    def __exit__(self, *exception: Any) -> bool | None:
        return self._context.__exit__(*exception)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Metrics:
        """Trains one step. Every rank gets rank 0's row of `metrics.jsonl`."""
        if self._is_stepping or not self._opened:
            raise Refusal("A run trains inside `with Run(config) as run:`, and outside its hooks.")
        if not (row := self._advance()):
            raise StopIteration
        self._row, self._metrics = row, self._hooks.from_rank_0(row)
        self.step = row["step"]
        if losses := {key: value for key, value in row.items() if key.startswith("valid_loss")}:
            self._hooks.call("validation", losses)
        self._hooks.call("step", self._metrics)
        return self._metrics

    @property
    def finished(self) -> bool:
        """Tells whether `train.steps` is reached. After a signal or a stop it is not."""
        return self.step >= self.config.train.steps

    def stop(self) -> None:
        """Saves and ends the loop after this step. One rank's asking is enough."""
        self._hooks.ask(stop=True)

    def save(self) -> None:
        """Saves this step, once the loop's body has ended. One rank's asking is enough."""
        if not self.config.checkpoint.every:
            raise Refusal("run.save() cannot work with checkpoint.every=0, which turns all saving off. Raise it.")
        self._hooks.ask(save=True)

    def validate(self) -> Metrics:
        """Returns the validation losses of the present weights, or none if a stop cut it short. All ranks call it."""
        state = self._state
        self._hooks.together("run.validate()")
        if not state.validation.has_data:
            raise Refusal("run.validate() has no data. Set data.valid or data.valid_share.")
        losses = state.validate(self.step)
        seconds = state.stopwatch.seconds.pop("valid") + self._row.get("valid_s", 0)
        if losses:
            figures = self._hooks.from_rank_0(losses | {"valid_s": seconds})
            self._row |= figures
            self._metrics |= figures
            self._hooks.call("validation", losses)
        return losses

    def weight_pieces(self) -> dict[str, Piece]:
        """Returns this rank's shards of the fp32 weights that learn. Writing into one changes the model."""
        return self._state.trainer.weight_pieces()

    def gradient_pieces(self) -> dict[str, Piece]:
        """Returns this rank's shards of the step's gradients, which are summed over all ranks."""
        if not self._state.has_gradients:
            raise Refusal("There are no gradients before the first step. Read them in the loop, or in on_gradients.")
        return self._state.trainer.gradient_pieces()

    def weight(self, name: str) -> Tensor:
        """Returns a copy of the whole weight, on every rank's CPU. All ranks call it together."""
        return self._whole("weight", name, self.weight_pieces())

    def gradient(self, name: str) -> Tensor:
        """Returns a copy of the whole gradient, on every rank's CPU. All ranks call it together."""
        if name in self.shapes and not self.config.params()[name].has_gradient:
            raise Refusal(f"{name} follows the experts' loads, and has no gradient. Read it with run.weight.")
        return self._whole("gradient", name, self.gradient_pieces())

    def on_gradients(self, hook: MetricsHook) -> MetricsHook:
        """`hook` runs before clipping and the update, with `step`, `loss` and `grad_norm`. It may change gradients."""
        return self._add("gradients", hook)

    def on_step(self, hook: MetricsHook) -> MetricsHook:
        """`hook` runs just before the loop's body, with the same metrics."""
        return self._add("step", hook)

    def on_validation(self, hook: MetricsHook) -> MetricsHook:
        """`hook` runs after each validation, with its losses."""
        return self._add("validation", hook)

    def on_save(self, hook: PathHook) -> PathHook:
        """`hook` gets a checkpoint's folder once it is whole. Training waits, so the weights are still its own."""
        return self._add("save", hook)

    def _add(self, event: Event, hook: Any) -> Any:
        if not callable(hook):
            raise Refusal(f"run.on_{event} takes a function of one argument, not {hook!r}.")
        self._hooks.functions[event].append(hook)
        return hook

    @property
    def _state(self) -> RunState:
        if not self._opened:
            raise Refusal("The run is not open. Use it inside `with Run(config) as run:`.")
        return self._opened

    @contextmanager
    def _open(self) -> Iterator[None]:
        check_installed(self.config)
        check_loggers(self.config.log)
        self.job = job = self._given_job or join_unsupervised(self.config.train.device, self.config.run)
        with ExitStack() as stack:
            _stop_on_signals(job, until=stack)
            self._hooks.connect(job, self.config.run.timeout_s)
            self._opened = state = stack.enter_context(open_run(self.config, job, self._hooks))
            stack.callback(setattr, self, "_opened", None)
            self.config, self.step, self.shapes = state.config, state.done_steps, state.config.trained_shapes()
            self._steps = steps(state)
            stack.callback(self._steps.close)
            try:
                yield
            except (Exception, SystemExit) as error:  # A second Ctrl-C is neither, and ends the run at once.
                self._hooks.fail(error)
                self._finish()
                raise
            self._finish()

    def _advance(self) -> Metrics | None:
        """Ends the step under way, and trains the next unless the ranks have agreed to stop."""
        self._row, self._metrics, self._is_stepping = {}, {}, True
        try:
            with torch.enable_grad():
                return self._own_error_first(lambda: next(self._steps, None))
        finally:
            self._is_stepping = False

    def _finish(self) -> None:
        if not self._has_failed:
            self.stop()
            self._advance()
            self._own_error_first(self._hooks.agree)  # Another rank may still make a call that needs all of them.

    def _own_error_first(self, work: Callable[[], Metrics | None]) -> Metrics | None:
        """The rank whose program raised an error gets that back, with a note of what became of the run."""
        try:
            return work()
        except Exception as outcome:
            self._has_failed = True
            if not (error := self._hooks.error):
                raise
            error.add_note(f"Ithaca: {outcome}")
        raise error

    def _whole(self, kind: str, name: str, pieces: dict[str, Piece]) -> Tensor:
        if name not in self.shapes:
            nearest = difflib.get_close_matches(str(name), self.shapes, 1, 0)[0]
            raise Refusal(f"{name} is no weight that learns. Did you mean {nearest}? run.shapes lists them.")
        self._hooks.together(f"run.{kind}({name!r})")
        # Several ranks may hold an element. The highest of the bit patterns is exact, where a mean would round.
        bits = torch.full(self.shapes[name], torch.iinfo(torch.int32).min, dtype=torch.int32, device="cpu")
        if piece := pieces.get(name):
            bits.view(torch.float32)[piece.slices] = piece.data.cpu()
        dist.all_reduce(bits, dist.ReduceOp.MAX, self.job.host_group)
        return bits.view(torch.float32)


def _stop_on_signals(job: Job, until: ExitStack) -> None:
    """The signals that stop `ithaca train` ask this job to stop. Python gives signals to the main thread alone."""
    ctrl_c = CtrlC(job.rank)

    def handle(number: int, _: object) -> None:
        job.request_stop()
        if number == signal.SIGINT and ctrl_c.is_second():
            raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            until.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
