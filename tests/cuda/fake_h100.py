"""Every patch of torch that makes this process a rank on an H100, with no GPU and no driver.

Tensors on `cuda` are fake: they have shapes, strides and storages, and no numbers. Those on the host stay real.
Inductor writes its real code for sm_90 and that code runs, with each Triton kernel noted instead of launched. NCCL's
process group is noted likewise. All of it goes to `DEVICE`.

`install` cannot be undone, and must come before Ithaca is imported. It leans on the private parts of one torch.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import types
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils._python_dispatch import TorchDispatchMode

from . import operators
from .device import Device, DeviceError
from .operators import tensors_in, touched_bytes
from .trace import MAIN_STREAM, MULTIPROCESSORS, Collective, Transfer, Work

TORCH = "2.14"
H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="H100",
    uuid="GPU-0",
    major=9,
    minor=0,
    multi_processor_count=MULTIPROCESSORS,
    total_memory=int(79.2 * 2**30),
    L2_cache_size=50 * 2**20,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)
STAGED_BYTES = 2**16  # CUDA copies this much from pageable memory without making the host wait
DEVICE = Device()
aten = torch.ops.aten
_kept = []


def install(cache):
    """`cache` is a new folder for compiled code: torch's caches do not notice a change to one of Ithaca's operators."""
    if not (torch.version.cuda and torch.__version__.startswith(f"{TORCH}.")):
        raise SystemExit(f"The fake H100 needs the CUDA build of torch {TORCH}, which `make test-cuda` installs.")
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=os.path.join(cache, "triton"))
    torch.set_num_threads(1)  # so that it can fork
    _patch_driver()
    _patch_inductor()
    _patch_nccl()
    torch.library.impl("aten::_scaled_mm.out", "Meta", _scaled_mm_into)
    _Operators().__enter__()
    # Inductor traces its patterns on the first graph that it has not cached, which fails inside one of our operators.
    with torch.compiler.config.patch(force_disable_caches=True), warnings.catch_warnings(action="ignore"):
        torch.compile(lambda x: x + 1)(torch.ones(8, device="cuda"))


# The driver.


class Event:
    _ids = itertools.count()

    def __init__(self, *args, **kwargs):
        self.id = next(self._ids)

    def record(self, stream=None):
        DEVICE.order.record_state(self.id, stream.id if stream else DEVICE.stream)

    def wait(self, stream=None):
        DEVICE.order.stream_wait_for_event(stream.id if stream else DEVICE.stream, self.id)

    def synchronize(self):
        DEVICE.host_waits("Event.synchronize", event=self.id)


class Stream:
    device = torch.device("cuda", 0)

    def __init__(self, device=None, priority=0, id=None):
        self.id = next(DEVICE.stream_ids) if id is None else id

    def __eq__(self, other):
        return isinstance(other, Stream) and other.id == self.id

    def __hash__(self):
        return self.id

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        DEVICE.host_waits("Stream.synchronize", stream=self.id)


@contextlib.contextmanager
def _on_stream(stream):
    before, DEVICE.stream = DEVICE.stream, stream.id if stream else DEVICE.stream
    try:
        yield
    finally:
        DEVICE.stream = before


class _Pinned:
    """Host memory that the device can copy to and from while the host goes on."""

    registered = {}  # the size at each address

    @classmethod
    def mark(cls, tensor):
        tensor.untyped_storage().is_marked_pinned = True
        return tensor

    @classmethod
    def holds(cls, tensor):
        if getattr(tensor.untyped_storage(), "is_marked_pinned", False):
            return True
        address = -1 if isinstance(tensor, FakeTensor) else tensor.data_ptr()
        return any(start <= address < start + size for start, size in cls.registered.items())


def _patch_driver():
    cuda, make_tensor, resize = torch.cuda, torch.tensor, torch.UntypedStorage.resize_
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: _Pinned.registered.update({address: size}) or 0,
        cudaHostUnregister=_Pinned.registered.pop,
    )
    answers = {
        **dict.fromkeys(["_lazy_init", "set_device", "set_rng_state"]),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        "device_count": 1,
        "get_device_properties": H100,
        "get_device_name": H100.name,
        "get_device_capability": (9, 0),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "is_current_stream_capturing": False,
        "cudart": runtime,
    }
    for name, answer in answers.items():
        setattr(cuda, name, lambda *args, answer=answer, **kwargs: answer)
    cuda.Stream, cuda.Event, cuda.stream = Stream, Event, _on_stream
    cuda.current_stream = lambda device=None: Stream(id=DEVICE.stream)
    torch.accelerator.current_stream = lambda device=None: Stream(id=DEVICE.stream)  # Dynamo wants two functions
    cuda.synchronize = lambda device=None: DEVICE.host_waits("synchronize")
    cuda.empty_cache = lambda: DEVICE.host_waits("empty_cache")
    cuda.reset_peak_memory_stats = lambda device=None: setattr(DEVICE.trace, "peak_bytes", DEVICE.allocated)
    cuda.max_memory_allocated = lambda device=None: DEVICE.trace.peak_bytes
    torch.backends.cudnn.version = lambda: int("{}{:02}{:02}".format(*torch._C._cudnn.getCompileVersion()))
    fake_tensor.init_gpu_context, FakeTensorMode.avoid_device_init = lambda device: None, True

    def tensor(data, *, device=None, pin_memory=False, **kwargs):
        """torch moves and pins this one out of any mode's sight."""
        if not pin_memory and (device is None or torch.device(device).type != "cuda"):
            return make_tensor(data, device=device, **kwargs)
        on_host = make_tensor(data, **kwargs)
        return _Pinned.mark(on_host) if pin_memory else on_host.to(device)

    def resized(storage, size):
        resize(storage, size)
        DEVICE.resized(storage)
        return storage

    torch.tensor, torch.UntypedStorage.resize_ = tensor, resized
    FakeTensor.data_ptr = lambda self: self.storage_offset() * self.element_size()  # for checks of alignment
    torch.Tensor.pin_memory = lambda self: _Pinned.mark(self.clone())
    torch.Tensor.record_stream = lambda self, stream: DEVICE.record_stream(self, stream.id)
    torch.Tensor.tolist, torch.Tensor.numpy = _noting_the_read("tolist"), _noting_the_read("numpy")
    torch._C._ensureCUDADeviceGuardSet()

    # Autograd asks CUDAHooks::hasPrimaryContext, which raises without a device.
    get_hooks = _library("libtorch_cpu")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.c_void_p
    _make_virtual_method_give_zero(get_hooks(), slot=4)
    # Its first pass starts a thread for each of the guard's `deviceCount`, and then it would refuse to run in a fork.
    guards = (ctypes.c_void_p * 2).in_dll(_library("libc10"), "_ZN3c104impl26device_guard_impl_registryE")
    restore = _make_virtual_method_give_zero(guards[1], slot=15)
    torch.ones((), requires_grad=True).backward()
    restore()
    run_backward = torch.autograd._engine_run_backward

    def in_this_thread(*args, **kwargs):
        outer = DEVICE.in_autograds_thread
        DEVICE.in_autograds_thread |= torch.autograd.is_multithreading_enabled()
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        finally:
            DEVICE.in_autograds_thread = outer

    torch.autograd._engine_run_backward = in_this_thread


def _noting_the_read(name):
    """These read a tensor's memory without an operator."""
    method = getattr(torch.Tensor, name)

    def read(tensor, **kwargs):
        if type(tensor) is torch.Tensor:
            DEVICE.host_touches(name, [tensor])
        return method(tensor, **kwargs)

    return read


def _library(name):
    return ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", f"{name}.so"))


def _make_virtual_method_give_zero(address, slot):
    """The C++ object gets a copy of its virtual table, whose first two words are a header."""
    table_pointer, table = ctypes.c_void_p.from_address(address), (ctypes.c_void_p * 130)()
    original = table_pointer.value
    ctypes.memmove(table, original - 16, ctypes.sizeof(table))
    zero = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    table[2 + slot] = ctypes.cast(zero, ctypes.c_void_p).value
    table_pointer.value = ctypes.addressof(table) + 16
    _kept.extend([table, zero])
    return lambda: setattr(table_pointer, "value", original)


# Operators.


class _Operators(TorchDispatchMode):
    """Runs what is on the host, and notes what is on the device. Floats read back are 0, and whole numbers 1."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if any(kind not in (FakeTensor, torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # FP8 tensors come back as operators on plain ones
        if func.is_view and isinstance(args[0], FakeTensor) and not _body_of(func):
            return self._view(func, args, kwargs)
        inputs, device = tensors_in([*args, *kwargs.values()]), kwargs.get("device")
        to_gpu = device is not None and torch.device(device).type == "cuda"
        if not (to_gpu or kwargs.get("pin_memory") or any(isinstance(x, FakeTensor) for x in inputs)):
            result = func(*args, **kwargs)
            if func.namespace == "c10d":
                # A host's sends really run, on gloo, and each directly follows a collective of all ranks.
                if func.name() not in ("c10d::send", "c10d::recv_"):
                    DEVICE.host_meets_peers(func.name())
            elif func.namespace == "aten":
                DEVICE.host_touches(func.name(), *operators.accesses(func, args, kwargs, None))
            return result
        DEVICE.note_autograd_node()
        if body := _body_of(func):
            with self:
                return body(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            DEVICE.host_waits("item", stream=DEVICE.stream)
            return 0.0 if args[0].is_floating_point() else 1
        if func is aten._to_copy.default and device is not None and _crosses_the_bus(args[0], torch.device(device)):
            return self._to_other_side(args[0], **kwargs)
        if func is aten.copy_.default and not (args[0].is_cuda and args[1].is_cuda):
            return _copy_with_the_host(*args, **kwargs)
        return self._launch(func, args, kwargs, inputs)

    def _view(self, func, args, kwargs):
        """Most operators are views, and this is several times faster than the fake mode's way."""
        DEVICE.note_autograd_node()
        with fake_tensor.in_kernel_invocation_manager(self._fake):
            result = func(*args, **kwargs)
        wrap = functools.partial(FakeTensor, self._fake, device=args[0].fake_device)
        return wrap(result) if isinstance(result, torch.Tensor) else [wrap(part) for part in result]

    def _launch(self, func, args, kwargs, inputs):
        takes_scalars = torch.Tag.pointwise in func.tags or func.overloadpacket in (aten.fill_, aten.masked_fill_)
        if any(x.is_cuda for x in inputs) and any(x.is_cpu and (x.dim() or not takes_scalars) for x in inputs):
            raise DeviceError(f"{func.name()} got tensors on both the CPU and the GPU")
        with self._fake:
            result = func(*args, **kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {}))
        if kwargs.get("pin_memory"):  # it stays fake, since it can be as large as the model
            return _Pinned.mark(result)
        reads, writes = operators.accesses(func, args, kwargs, result)
        for output in tensors_in(result):
            if output.is_cuda:
                DEVICE.allocate(output.untyped_storage())
        if any(x.is_cuda and x.numel() for x in writes):
            DEVICE.launch(func.name(), operators.work_of(func, args, kwargs, reads, writes, values_of), reads, writes)
        elif not any(x.is_cuda for x in inputs):
            DEVICE.host_touches(func.name(), reads, writes)
        return result

    def _to_other_side(self, source, *, device, dtype=None, non_blocking=False, **_):
        if torch.device(device).type == "cuda":
            with self._fake:
                target = torch.empty_like(source, device=device, dtype=dtype)
        else:
            target = torch.zeros(source.shape, dtype=dtype or source.dtype)
        return _copy_with_the_host(
            _Pinned.mark(target) if non_blocking and target.is_cpu else target, source, non_blocking
        )


def _scaled_mm_into(*args, out, **kwargs):
    """torch has a meta kernel only for the variant that allocates."""
    result = aten._scaled_mm.default(*args, **kwargs)
    if (result.shape, result.dtype) != (out.shape, out.dtype) or not out.is_contiguous() or out.storage_offset() % 4:
        raise DeviceError("the scaled matmul's result does not fit the tensor given for it")
    return out


def _crosses_the_bus(source, device):
    return {source.device.type, device.type} == {"cpu", "cuda"}


def _copy_with_the_host(target, source, non_blocking=False):
    if torch.broadcast_shapes(target.shape, source.shape) != target.shape:
        raise DeviceError(f"cannot copy {list(source.shape)} into {list(target.shape)}")
    if not (target.is_cuda or source.is_cuda):
        DEVICE.host_touches("copy_", [source], [target])
    elif target.numel():
        on_host, direction = (source, "to the device") if target.is_cuda else (target, "to the host")
        is_pinned = _Pinned.holds(on_host)
        reads = [source] if is_pinned or source.is_cuda else []  # pageable memory has been read when the call returns
        DEVICE.launch("copy " + direction, Work("transfer", target.nbytes, unit=direction), reads, [target])
        if not (non_blocking and (is_pinned or (target.is_cuda and source.nbytes <= STAGED_BYTES))):
            DEVICE.host_waits("a copy " + direction, stream=DEVICE.stream)
        if source.dtype == torch.int32 and not isinstance(source, FakeTensor):
            target.untyped_storage().values = source.clone()  # attention's work depends on its documents' bounds
    return target


def values_of(tensor):
    values = tensor.untyped_storage().values
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).tolist()


@functools.cache
def _body_of(func):
    """The operators that are only Python, or other operators, on a GPU too."""
    if func.namespace == "ithaca":
        return torch._library.custom_ops._maybe_get_opdef(func)._init_fn
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    if func.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA"):
        return functools.partial(func._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    return None


# Inductor.


class _TritonKernel:
    def __init__(self, name, source):
        self._name, self._source = name, source
        self._parameters = re.search(rf"^def {name}\((.*)\):$", source, re.MULTILINE)[1].split(", ")
        self._mutated = re.search(r"'mutated_arg_names': \[(.*?)\]", source)[1]
        self._is_static = all(f"\n    {each} = " in source for each in self._parameters if each.endswith("numel"))
        self._bytes = 1e9 * float(re.search(r"'kernel_num_gb': ([\d.e+-]+)", source)[1])

    def run(self, *args, stream):
        given = dict(zip(self._parameters, args, strict=False))
        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        if not all(x.is_cuda for x in tensors.values()):
            raise DeviceError(f"{self._name} got a tensor on the CPU")
        reads = [x for name, x in tensors.items() if name.startswith("in_")]
        writes = [x for name, x in tensors.items() if not name.startswith("in_ptr") or name in self._mutated]
        blocks = given["xnumel"] * given.get("ynumel", 1)  # a reduction has a block for each result, at most
        work = Work(bytes=self._bytes if self._is_static else touched_bytes(reads + writes), blocks=blocks)
        DEVICE.trace.kernels.add(self._source)
        DEVICE.launch(self._name, work, reads, writes)


def _patch_inductor():
    import triton
    from torch.utils import _triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
    driver.utils.get_device_properties = lambda device: {"max_shared_mem": H100.shared_memory_per_block_optin}
    triton.runtime.driver.set_active(driver)
    _triton.has_triton = lambda *args, **kwargs: True  # before Inductor is imported
    torch._C._cuda_getCurrentRawStream = lambda device: MAIN_STREAM

    from torch._dynamo import config as dynamo_config
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import async_compile, config, output_code
    from torch._inductor.codegen.simd import SIMDKernel
    from torch._inductor.runtime import triton_helpers

    from .generated import kernel_bytes

    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = staticmethod(lambda *_: H100)
    triton_helpers.set_driver_to_gpu = lambda: None
    dynamo_config.inline_torch_dispatch_torch_compile = False  # so that it compiles under `_Operators`
    # These would run on the device while compiling.
    config.joint_graph_constant_folding = config.shape_padding = False
    config.compile_threads, config.use_static_cuda_launcher, config.bundle_triton_into_fx_graph_cache = 1, False, False
    config.benchmark_combo_kernel = True  # without combo kernels, it only notes each kernel's bytes
    SIMDKernel.estimate_kernel_num_bytes = lambda kernel: kernel_bytes(kernel, H100)
    async_compile.AsyncCompile.triton = lambda self, name, source, device_str="cuda": _TritonKernel(name, source)

    guards, run_graph = torch._C._dynamo.guards, output_code.CompiledFxGraph.__call__
    guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    guards._reinterpret_tensor = lambda x, size, stride, offset=0: x.as_strided(
        size, stride, x.storage_offset() + offset
    )
    guards.copy_if_misaligned = lambda x: x.clone() if x.data_ptr() % 16 else x

    def noted(graph, inputs):
        if DEVICE.in_autograds_thread and not graph.fx_kwargs["is_backward"]:
            raise DeviceError("a function is compiled in autograd's thread, which lacks the compiler's settings")
        _kept.append(graph)  # so that no later graph gets its id
        DEVICE.trace.graphs.setdefault(id(graph), DEVICE.phase)
        return run_graph(graph, inputs)

    output_code.CompiledFxGraph.__call__ = noted


# NCCL.


class _Work(dist.Work):
    """As torch's does, it keeps its tensors from the allocator until a stream has waited for it."""

    unwaited = set()

    def __init__(self, tensors=()):
        super().__init__()
        self._done, self._tensors = Stream(id=DEVICE.stream).record_event(), tensors
        if tensors:
            self.unwaited.add(self)

    def wait(self, timeout=None):
        self._done.wait()
        self._tensors = ()
        self.unwaited.discard(self)
        return True


class _Nccl(dist.ProcessGroup):
    """A synchronous collective runs on the caller's stream, and all else on a stream of its communicator's."""

    def __init__(self, options, backend_options):
        super().__init__(options.group_rank, options.group_size)
        self._ranks = tuple(options.global_ranks_in_group or range(options.group_size))
        self._name, self._streams = options.group_id, {}

    group_name = property(lambda self: self._name)

    def _get_backend(self, device):
        return types.SimpleNamespace(_is_initialized=lambda: False, set_timeout=id, _set_default_timeout=id)

    def getBackendName(self):
        return "nccl"

    def allreduce(self, tensors, options):
        return self._collective("all_reduce", tensors[0], tensors[0], 2 * tensors[0].nbytes, options)

    def broadcast(self, tensors, options):
        return self._collective("broadcast", tensors[0], tensors[0], tensors[0].nbytes, options)

    def all_gather_single(self, whole, part, options):
        self._require(whole.numel() == self.size() * part.numel(), "an all-gather's sizes do not fit")
        return self._collective("all_gather", part, whole, whole.nbytes, options)

    def reduce_scatter_single(self, part, whole, options):
        self._require(whole.numel() == self.size() * part.numel(), "a reduce-scatter's sizes do not fit")
        return self._collective("reduce_scatter", whole, part, whole.nbytes, options)

    def all_to_all_single(self, received, sent, receive_sizes, send_sizes, options):
        transfers = []
        for sends, tensor, sizes in (True, sent, send_sizes), (False, received, receive_sizes):
            sizes = sizes or [len(tensor) // self.size()] * self.size()
            self._require(sum(sizes) == len(tensor), "an all-to-all's sizes do not fit")
            for peer, rows in zip(self._ranks, sizes, strict=True):
                if rows * tensor.nbytes and peer != DEVICE.trace.rank:
                    transfers.append(Transfer(sends, peer, str(tensor.dtype), tensor.nbytes // len(tensor) * rows))
        collective = self._with_transfers("all_to_all", self._ranks, transfers)
        return self._issue(collective, [sent], [received], options.asyncOp)

    def send(self, tensors, peer, tag):
        return self.point_to_point([(True, tensors[0], peer)], pair=(self.rank(), peer))

    def recv(self, tensors, peer, tag):
        return self.point_to_point([(False, tensors[0], peer)], pair=(self.rank(), peer))

    def point_to_point(self, parts, pair=None):
        ranks = tuple(self._ranks[rank] for rank in sorted(pair)) if pair else self._ranks
        transfers = [Transfer(sends, self._ranks[peer], str(x.dtype), x.nbytes) for sends, x, peer in parts]
        reads, writes = ([x for sends, x, _ in parts if sends == side] for side in (True, False))
        collective = self._with_transfers("p2p" if pair else "batched p2p", ranks, transfers)
        return self._issue(collective, reads, writes, True)

    def _collective(self, name, source, target, whole_bytes, options):
        sent = whole_bytes * (1 - 1 / self.size())
        signature = str(source.dtype), source.numel(), str(getattr(options, "reduceOp", None) and options.reduceOp.op)
        collective = Collective(name, self._name, self._ranks, sent, signature)
        return self._issue(collective, [source], [target], options.asyncOp)

    def _with_transfers(self, name, ranks, transfers):
        sent = sum(each.bytes for each in transfers if each.sends)
        return Collective(name, self._name, ranks, sent, transfers=tuple(transfers))

    def _issue(self, collective, reads, writes, is_async):
        tensors, name = reads + writes, collective.name
        self._require(all(x.is_cuda for x in tensors), f"NCCL's {name} got a tensor on the CPU")
        self._require(all(x.is_contiguous() for x in tensors), f"NCCL's {name} got a tensor that is not contiguous")
        self._require("p2p" in name or reads[0].dtype == writes[0].dtype, f"NCCL's {name} got two dtypes")
        stream = self._streams.setdefault((name == "p2p", collective.ranks), Stream()) if is_async else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with _on_stream(stream):
            DEVICE.launch(name, Work("collective", touched_bytes(tensors)), reads, writes, collective)
            return _Work(tensors if is_async else ())

    @staticmethod
    def _require(condition, message):
        if not condition:
            raise DeviceError(message)


def _patch_nccl():
    def batch(parts):
        return [parts[0].group.point_to_point([(op.op is dist.isend, op.tensor, op.group_peer) for op in parts])]

    dist.Backend._plugins["NCCL"] = dist.Backend._BackendPlugin(_Nccl, True)
    dist.batch_isend_irecv = batch


@contextlib.contextmanager
def world(rank, size, store=None):
    """A job's default process group. Without a store there are no peers, and gloo too sends nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    DEVICE.reset(rank)
    _clear_sharding_prop_cache()  # it holds the local shapes of the rank that was played last
    torch.use_deterministic_algorithms(False)  # which an earlier job may have turned on
    plugins = dist.Backend._plugins
    with mock.patch.dict(plugins, {} if store else {"GLOO": plugins["FAKE"]}):
        dist.init_process_group("nccl", store=store or FakeStore(), rank=rank, world_size=size)
        try:
            yield DEVICE.trace
        finally:
            dist.destroy_process_group()
            _Work.unwaited.clear()
