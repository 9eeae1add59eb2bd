"""Tokenises batches on all cores and gives them back in order.

It uses processes, since turning the tokenizer's results into arrays holds the GIL, which would cap threads' rate.
"""

import ctypes
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from ...parallel_state.errors import Failure
from ..storage.threads import submitted_ahead

AHEAD = 4  # Each worker has this many batches queued, so that a long one does not leave the others idle.
TRIM_EVERY = 32  # The heap is trimmed after this many batches.

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_work: Callable[[Any], Any]  # Only workers set it.
_batches = itertools.count(1)  # It counts the batches that this process has handled.


@contextmanager
def worker_pool(
    work: Callable[[Batch], Result], workers: int | None
) -> Iterator[Callable[[Iterable[Batch]], Iterator[Result]]]:
    """The workers are forked, so that they share the tokenizer's memory. By default each core has one."""
    workers = workers or len(os.sched_getaffinity(0))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))

    def submit(batch: Batch) -> Future[Result]:
        _trim_heap()
        return pool.submit(_run, batch)

    try:
        pool.submit(int).result()  # This forks them now, before the readers and the progress bar start threads.
        yield lambda batches: submitted_ahead(submit, batches, AHEAD * workers + 1)
    except BrokenProcessPool:
        raise Failure(
            f"One of {workers} workers was killed, perhaps for lack of memory. Try fewer --workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(batch: object) -> Any:
    _trim_heap()
    return _work(batch)


def _trim_heap() -> None:
    """Buffers of ever new sizes leave holes in glibc's heap, which would make memory creep up with the input."""
    if next(_batches) % TRIM_EVERY == 0 and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
