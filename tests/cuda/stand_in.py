"""A stand-in for a GPU: a torch device of its own, whose memory is the host's.

Its tensors are plain ``torch.Tensor`` objects, so the product takes the routes that it takes on a GPU.
It refuses to mix devices, sends kernels to Triton's interpreter, counts calls and waits, and can
capture a graph. torch cannot forget a device, so ``install`` needs a process of its own.
"""

import ctypes
import warnings
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from numbers import Number
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from lowprec.kernels import devices
from tests.cuda.interpreter import interpreted

NAME = "standin"

aten = torch.ops.aten

_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_CPU, _DLPACK_OTHER = 1, 12
_SHAPE_ONLY = {aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.set_, aten.is_set_to}
_ALLOCATIONS = {aten.empty, aten.empty_strided}
# The host needs a value, or a size that depends on values.
_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount}
_READS |= {aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.repeat_interleave}
_COLLECTIVES = "allreduce_", "broadcast_", "allgather_", "_allgather_base_", "alltoall_base_", "barrier"
_INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_installed, _logs, _graphs, _idle = ExitStack(), [], [], []


class Log:
    """The names of the ``calls`` that would launch a kernel or a copy, and of those that ``waits``.

    ``sizes`` has each call's grid and the sizes of its tensors, and the size of each allocation.
    """

    def __init__(self):
        self.calls, self.waits, self.sizes = [], [], []


class Graph(list):
    """Calls, with the memory and the numbers that they were captured with."""

    def replay(self):
        for call in self:
            call()


@contextmanager
def counted():
    """Yield the ``Log`` of what is asked of the device within."""
    _logs.append(Log())
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


@contextmanager
def idle():
    """Run no Triton kernel within. The host never sees their results, so it makes the same calls."""
    _idle.append(True)
    try:
        yield
    finally:
        _idle.pop()


@contextmanager
def captured():
    """Yield the ``Graph`` of the calls within. Unlike CUDA, this also runs them, as a first replay."""
    _graphs.append(Graph())
    try:
        yield _graphs[-1]
    finally:
        _graphs.pop()


def install():
    """Make ``torch.device(NAME)`` exist."""
    from torch.distributed.checkpoint import filesystem
    from triton.runtime.interpreter import InterpretedFunction

    if hasattr(torch, NAME):
        return
    _setup_privateuseone_for_python_backend(NAME)
    module = getattr(torch, NAME)
    module.is_current_stream_capturing = lambda: bool(_graphs)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.autograd.set_multithreading_enabled(False)
    # It has no streams and no pinned memory, with which a checkpoint would overlap its copies.
    filesystem._OverlappingCpuLoader = lambda resolve, **_: filesystem._SerialCpuLoader(resolve)
    everything, each = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    # torch would build these from other ops, but a GPU has kernels for them.
    for op in (aten.copy_.default, aten.sort.stable, aten.resize_.default, aten._foreach_add_.List):
        each.impl(op, partial(_run, op), "PrivateUse1")
    collectives = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # of replacing torch's own
        for name in _COLLECTIVES:
            op = getattr(torch.ops.c10d, name).default
            collectives.impl(op, partial(_communicate, op), "PrivateUse1")
    _installed.callback(lambda: (everything, each, collectives))
    _installed.enter_context(interpreted(NAME))
    _installed.enter_context(mock.patch.multiple(torch.UntypedStorage, clone=_clone, to=_move))
    run = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        _note(kernel.fn.__name__, False, args, kwargs["grid"])
        if not _idle:
            _keep(partial(run, kernel, *map(_on_host, args), **kwargs))()

    _installed.enter_context(mock.patch.object(InterpretedFunction, "run", launch))
    assert devices.backend_of(torch.device(NAME)) == "triton"


def init_process_group(store, rank, size):
    """Join ranks whose collectives take the stand-in's tensors as well as the CPU's."""
    dist.init_process_group("gloo", store, timedelta(seconds=90), size, rank)


def _communicate(op, *args, **kwargs):
    """Run a collective through the CPU's back end, on the same memory."""
    _note(op.overloadpacket.__name__, False)
    result = op(*tree_map_only(torch.Tensor, _on_host, args), **kwargs)
    return (args[0], *result[1:]) if isinstance(result, tuple) else result


def _run(op, *args, **kwargs):
    """Run an op's CPU kernel on the same memory."""
    packet = op.overloadpacket
    if packet in _SHAPE_ONLY:
        return op.redispatch(_CPU_KERNELS, *args, **kwargs)
    if packet is aten.resize_:
        return _resize(*args[:2])
    _check_devices(op, args, kwargs)
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    hosts = {id(x): _on_host(x) for x in given}
    own_args, own_kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    own_args = [  # a number may stand for a tensor, but not in every op's Python binding
        torch.as_tensor(np.array(x), device="cpu")
        if isinstance(x, Number) and str(formal.type) == "Tensor"
        else x
        for x, formal in zip(own_args, op._schema.arguments, strict=False)
    ]
    if "device" in own_kwargs:
        own_kwargs["device"] = "cpu"
    if packet in _ALLOCATIONS:
        result = op(*own_args, **own_kwargs)
        for log in _logs:
            log.sizes.append((packet.__name__, result.numel()))
        _keep(lambda: result)  # a graph owns its memory
        return _relabelled(result, _DLPACK_OTHER)
    _note(packet.__name__, _waits(op, args, kwargs), given)
    for argument in op._schema.arguments:
        if argument.is_out and not (out := kwargs[argument.name]).numel():  # the op may resize it
            own_kwargs[argument.name] = hosts[id(out)] = hosts[id(out)].clone()
    result = op(*own_args, **own_kwargs)
    _keep(partial(_redo, partial(op, *own_args, **own_kwargs), result))
    originals = {id(hosts[id(x)]): x for x in given}

    def on_device(x):
        if id(x) not in originals:
            return _relabelled(x, _DLPACK_OTHER)
        original = originals[id(x)]
        return original if original.shape == x.shape else original.set_(_relabelled(x, _DLPACK_OTHER))

    return tree_map_only(torch.Tensor, on_device, result)


def _check_devices(op, args, kwargs):
    """As on a GPU, only a copy, an index or a scalar may be on the host."""
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} expected a generator of the device's, but found the CPU's")
    if op is not aten.copy_.default:
        checked = (args[0], args[2:]) if op.overloadpacket in _INDEXING else (args, kwargs)
        if any(isinstance(x, torch.Tensor) and x.is_cpu and x.dim() for x in tree_leaves(checked)):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")


def _waits(op, args, kwargs):
    if op is aten.copy_.default:
        is_queued = args[2:] == (True,) or kwargs.get("non_blocking")
        return args[0].is_cpu or (args[1].is_cpu and not is_queued)
    if op.overloadpacket in _INDEXING:
        return any(x is not None and (x.dtype == torch.bool or x.is_cpu) for x in args[1])
    return op.overloadpacket in _READS


def _note(name, waits, arguments=(), grid=()):
    if waits and _graphs:
        raise RuntimeError(f"{name} waits for the device, which a capture does not permit")
    for log in _logs:
        log.calls.append(name)
        log.waits += [name] * waits
        log.sizes.append((name, *grid, *(x.numel() for x in arguments if isinstance(x, torch.Tensor))))


def _keep(call):
    for graph in _graphs:
        graph.append(call)
    return call


def _redo(call, results):
    for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        if old is not new:
            old.copy_(new)


def _clone(storage, clone=torch.UntypedStorage.clone):
    """torch has no allocator for the device, so only a tensor can get new memory on it."""
    return _bytes_of(storage).clone().untyped_storage() if storage.device.type == NAME else clone(storage)


def _move(storage, *, device, non_blocking=False):
    return _bytes_of(storage).to(device).untyped_storage()


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _resize(tensor, shape):
    new = tensor.new_empty(shape)
    if new.numel() <= tensor.numel():
        return tensor.as_strided_(shape, new.stride())
    _on_host(new).view(-1)[: tensor.numel()] = _on_host(tensor).reshape(-1)
    return tensor.set_(new.untyped_storage(), 0, shape, new.stride())


def _on_host(x):
    return _relabelled(x, _DLPACK_CPU) if isinstance(x, torch.Tensor) and x.device.type == NAME else x


def _relabelled(tensor, device_type):
    """Return the same memory under another device's name, by way of DLPack."""
    capsule = torch._C._to_dlpack(tensor)
    # A DLTensor starts with a pointer to the data, then the device's type and number.
    (ctypes.c_int32 * 2).from_address(_pointer_of(capsule, b"dltensor") + 8)[:] = device_type, 0
    return torch._C._from_dlpack(capsule)
