"""A GPU's streams and caching allocator, with no arithmetic. The order of launches is torch's CUDA sanitizer's."""

import itertools
import sys
import weakref
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch.cuda._sanitizer import StreamSynchronizations

from .trace import MAIN_STREAM, Collective, HostSync, Launch, Trace, Work

ROOT = Path(__file__).parents[2]


class DeviceError(AssertionError):
    """A real GPU would refuse this, or compute something else."""


class _Access(NamedTuple):
    number: int  # of the launch, from 1
    note: str = ""


@dataclass
class _Block:
    """Reads are those since the last write: the latest of each stream."""

    size: int
    stream: int | None  # that it was allocated on; None for host memory
    write: dict[int, _Access] = field(default_factory=dict)
    reads: dict[int, _Access] = field(default_factory=dict)
    recorded: set[int] = field(default_factory=set)  # the allocator waits for these streams before it reuses the block


class Device:
    def __init__(self):
        self.stream_ids = itertools.count(MAIN_STREAM + 1)
        self.reset(0)

    def reset(self, rank):
        self.trace, self.phase, self.stream = Trace(rank), "start-up", MAIN_STREAM
        self.order, self.allocated = StreamSynchronizations(), 0
        self.in_autograds_thread = False  # where a GPU's backward pass would now be
        self._blocks, self._freed, self._forward_stacks = {}, {}, {}

    def launch(self, operator, work, reads=(), writes=(), collective=None):
        launches, stream = self.trace.launches, self.stream
        after = self.clock()
        launches.append(Launch(operator, self.phase, stream, after, self.stack(), work, collective))
        self.order.update_seq_num(stream, len(launches))
        access = _Access(len(launches))
        for block in self._blocks_of(reads):
            self._check(block.write, after, "reads")
            block.reads[stream] = access
        for block in self._blocks_of(writes):
            self._check(block.reads or block.write, after, "writes")
            block.write, block.reads = {stream: access}, {}

    def clock(self):
        self.order._ensure_stream_exists(self.stream)
        return dict(self.order.current_sync_states[self.stream])

    def host_touches(self, operator, reads=(), writes=()):
        """The host must have waited for the copies that use its memory."""
        for tensor, is_written in [*((x, False) for x in reads), *((x, True) for x in writes)]:
            block = self._blocks.get(tensor.untyped_storage()._cdata)
            for stream, access in (block.write | (block.reads if is_written else {})).items() if block else ():
                if access.number > self.order.host_sync_state.get(stream, 0):
                    here = f"the host's {operator} in {_place(self.stack())}"
                    self.trace.races.append(f"{here} has not waited for {self._describe(access.number)}")

    def host_waits(self, what, stream=None, event=None):
        """For one stream or event, or else for the whole device."""
        self.trace.host_syncs.append(HostSync(what, self.phase, len(self.trace.launches), self.stack()))
        if event is not None:
            self.order.all_streams_wait_for_event(event)
        elif stream is not None:
            self.order.all_streams_wait_for_stream(stream)
        else:
            self.order.sync_all_streams()

    def host_meets_peers(self, name):
        """In a collective over gloo. The loop's own all span the job."""
        collective = Collective(name, "gloo", tuple(range(torch.distributed.get_world_size())), 0)
        call = Launch(name, self.phase, MAIN_STREAM, {}, self.stack(), Work(), collective)
        self.trace.host_collectives.append((len(self.trace.launches), call))

    def allocate(self, storage, on_device=True):
        """Any block that this stream has freed may be the one that it gets, with all that still goes on in it."""
        key, blocks = storage._cdata, self._blocks
        if key not in blocks:
            weakref.finalize(storage, self._forget, blocks, key).atexit = False
            inherited = dict(self._freed.get(self.stream, {})) if on_device else {}
            blocks[key] = _Block(storage.nbytes() * on_device, self.stream if on_device else None, reads=inherited)
            self.allocated += blocks[key].size
            self.trace.peak_bytes = max(self.trace.peak_bytes, self.allocated)
        return blocks[key]

    def resized(self, storage):
        """FSDP frees a storage, and later allocates it again, while its tensors live on."""
        if storage._cdata in self._blocks:
            self._forget(self._blocks, storage._cdata)
            self.allocate(storage)

    def record_stream(self, tensor, stream):
        self.allocate(tensor.untyped_storage()).recorded.add(stream)

    def note_autograd_node(self):
        """Called for each operator, so that the backward pass of the newest node is put down to this place."""
        if (number := torch.autograd._get_sequence_nr() - 1) not in self._forward_stacks:
            self._forward_stacks[number] = self.stack()

    def stack(self):
        names, frame = [], sys._getframe(1)
        while frame:
            if frame.f_code.co_name == "_engine_run_backward" and (node := torch._C._current_autograd_node()):
                return (*names, f"autograd:{node.name()}", *self._forward_stacks.get(node._sequence_nr(), ()))
            if name := _name_of(frame.f_code):
                names.append(name)
            frame = frame.f_back
        return tuple(names)

    def _blocks_of(self, tensors):
        for tensor in tensors:
            if tensor.numel():
                if not (storage := tensor.untyped_storage()).nbytes():
                    raise DeviceError(f"{self._describe(len(self.trace.launches))} uses a storage that was freed")
                yield self.allocate(storage, tensor.is_cuda)

    def _check(self, earlier, after, verb):
        for stream, access in earlier.items():
            if stream != self.stream and access.number > after.get(stream, 0):
                here, other = self._describe(len(self.trace.launches)), self._describe(access.number)
                self.trace.races.append(f"{here} {verb} memory{access.note} without waiting for {other}")

    def _forget(self, blocks, key):
        block = blocks.pop(key, None)
        if blocks is self._blocks and block and block.stream is not None:
            self.allocated -= block.size
            freed = self._freed.setdefault(block.stream, {})
            for stream, access in (block.write | block.reads).items():
                if stream not in block.recorded and access.number > freed.get(stream, _Access(0)).number:
                    freed[stream] = _Access(access.number, " that the allocator may have handed out again,")

    def _describe(self, number):
        launch = self.trace.launches[number - 1]
        return f"{launch.operator} in {_place(launch.stack)} (stream {launch.stream}, {launch.phase})"


def _place(stack):
    return " < ".join(stack[:3])


@cache
def _name_of(code):
    """Of the frames that say what a launch is for: the product's and the pipeline's."""
    path = Path(code.co_filename)
    if path.parent.name == "pipelining":
        return f"pipelining:{code.co_name}"
    if any(path.is_relative_to(ROOT / package) for package in ("parallel_state", "models", "engine")):
        return f"{path.relative_to(ROOT).with_suffix('')}:{code.co_name}"
    return None
