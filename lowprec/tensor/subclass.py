"""The tensor subclass, and the functions through which the rest of lowprec reads and writes its storage."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor

from lowprec.integrations.compiler import before_taking_apart
from lowprec.integrations.patching import once
from lowprec.integrations.tensors import make_wrapper_subclass, no_subclass_functions, tracing_state
from lowprec.kernels import ops
from lowprec.kernels.rules import working_dtype
from lowprec.kernels.streams import new_stream, resolve_seed
from lowprec.tables import weight_initialisers
from lowprec.tables.hand_averages import mark_as_clone
from lowprec.tables.store import zch_table_behind
from lowprec.tensor import noise, pickling
from lowprec.tensor.dtypes import REPORTED_DTYPES, STORAGE_DTYPES, Rounding, check_state_dtype, is_nearest
from lowprec.tensor.fsdp import GatheredAsStored
from lowprec.tensor.handlers import ATEN_OPS, CALL, FUNCTIONS, Handler, handler_of, kind_of
from lowprec.tensor.packing import Packing, decode_rows, encode_rows_, new_rows, packing_for, width_in, within

FUNCTIONS.update(weight_initialisers.WRITES)

_Constructor = TypeVar("_Constructor", bound=Handler)
_Class = TypeVar("_Class", bound=type["SRTensor"])


_PACKED: list[type["SRTensor"]] = []  # the subclass for packed rows, which builds on this module
_INSTALLERS: list[Callable[["Settings"], None]] = []
_DTYPES_IN_USE: set[tuple[torch.dtype, ...]] = set()


class Settings(NamedTuple):
    """All that an ``SRTensor`` has besides its two tensors.

    Pickles hold these in order, so a new one goes last and has a default.
    """

    dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32
    nearest: bool = False
    origin: int = 0  # where a shard's noise starts in that of the whole table
    packing: Packing | None = None  # for 8 and 4 bits


def _or_as_a_parameter(new: _Constructor) -> _Constructor:
    """Let loaders call the class as they would call ``nn.Parameter``."""

    @functools.wraps(new)
    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if "requires_grad" in kwargs and args:
            return FUNCTIONS[SRTensor](*args, **kwargs)
        return new(cls, *args, **kwargs)

    return cast(_Constructor, construct)


class SRTensor(GatheredAsStored, Tensor):
    """A tensor that stores 16 bits or fewer, reports a wider dtype, and rounds every write stochastically.

    Reads give plain tensors of the reported dtype, so gradients and optimizer arithmetic keep
    their precision. A view or a clone is an ``SRTensor`` too. ``quantize_`` makes these for you,
    and docs/srtensor.md says what each op does.

    Args:
        stored: The bf16 or fp16 values. They are shared, not copied.
        dtype: The dtype to report.
        state_dtype: ``torch.float32`` or ``torch.bfloat16``: how optimizers store its state.
        rounding: ``"nearest"`` gives the baseline that loses small updates.
        seed: Seeds the noise. ``None`` draws one from torch's generator.

    >>> weight = SRTensor(torch.ones(10_000, dtype=torch.bfloat16), seed=0)
    >>> for _ in range(100):
    ...     _ = weight.add_(0.001)
    >>> weight.dtype, weight.stored.dtype, round(weight.mean().item(), 2)
    (torch.float32, torch.bfloat16, 1.1)
    """

    stored: Tensor
    """The plain tensor itself: 16-bit values, or uint8 packed rows. Writes to it are not rounded."""

    _stream: Tensor
    _settings: Settings

    @_or_as_a_parameter
    def __new__(
        cls,
        stored: Tensor,
        *,
        dtype: torch.dtype = torch.float32,
        state_dtype: torch.dtype = torch.float32,
        rounding: Rounding = "stochastic",
        seed: int | None = None,
    ) -> "SRTensor":
        if getattr(stored, "dtype", None) not in STORAGE_DTYPES:
            raise ValueError(
                "the dtype of stored must be torch.bfloat16 or torch.float16, "
                f"got {getattr(stored, 'dtype', None)!r}; quantize_ makes tensors of 8 and 4 bits"
            )
        check_state_dtype(state_dtype)
        if isinstance(stored, SRTensor) or stored.layout != torch.strided:
            raise TypeError("stored must be a plain dense tensor")
        if dtype not in REPORTED_DTYPES:
            raise ValueError(f"dtype must be a floating-point dtype of 16 bits or more, got {dtype!r}")
        settings = Settings(dtype, state_dtype, is_nearest(rounding))
        return wrap(stored.detach(), new_stream(resolve_seed(seed)), settings)

    def __init__(self, *_: object, **__: object) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with no_subclass_functions():
                return func(*args, **kwargs or {})
        if tracing_state():
            refuse_torchscript()
        outer = CALL.function
        try:
            CALL.function = func
            with no_subclass_functions():
                if func in FUNCTIONS:
                    result = FUNCTIONS[func](*args, **kwargs or {})
                    if result is not NotImplemented:
                        return result
                return func(*args, **kwargs or {})
        finally:
            CALL.function = outer

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with no_subclass_functions():
            result = handler_of(func)(func, *args, **kwargs or {})
            if result is NotImplemented:
                result = ATEN_OPS[kind_of(func)](func, *args, **kwargs or {})
            return result

    def __tensor_flatten__(self) -> tuple[list[str], Settings]:
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            once(before_taking_apart, _refuse_lowering)
        return ["stored", "_stream"], self._settings

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], settings: Settings, *_: object) -> "SRTensor":
        return wrap(inner["stored"], inner["_stream"], settings)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        notes = ", rounding='nearest'" * self._settings.nearest + ", requires_grad=True" * self.requires_grad
        contents = ""
        if self._settings.packing is not None:
            contents = f"size={tuple(self.shape)}, storage_dtype={self.storage_dtype}"
        return f"SRTensor({contents or repr(self.stored)}, dtype={self.dtype}{notes})"

    def __format__(self, spec: str) -> str:
        return (
            format(self.tolist(), spec)
            if self.dim() == 0 and not self.is_meta
            else object.__format__(self, spec)
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _rebuild, pickling.parts_of(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SRTensor":
        return cast(SRTensor, mark_as_clone(pickling.deep_copy(self, memo, wrap), zch_table_behind(self)))

    @property
    def data(self) -> Tensor:
        """An alias that autograd does not see. Assigning to it keeps the storage dtype."""
        return wrap(self.stored, self._stream, self._settings)

    @data.setter
    def data(self, value: Tensor) -> None:
        value = getattr(value, "stands_for", value)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            raise TypeError(
                f"an SRTensor's data must be floating point, got {getattr(value, 'dtype', value)}"
            )
        if value.dtype not in REPORTED_DTYPES:
            raise TypeError(f"an SRTensor's data must have 16 bits or more, got {value.dtype}")
        if value.layout != torch.strided:
            raise TypeError(f"an SRTensor's data must be dense, got {value.layout}")
        weight_initialisers.check_copy(self, value)
        if isinstance(value, SRTensor):
            noise.copy_back_(self._stream, value._stream)
        packing = packing_for(self.storage_dtype, width_in(value.shape))
        is_exact = storage_dtype_of(value) == self.storage_dtype and packing_of(value) == packing
        stored = (
            storage_of(value).detach()
            if is_exact
            else new_rows(value.shape, self.storage_dtype, value.device)
        )
        new = wrap(stored, self._stream, self._settings._replace(dtype=value.dtype, packing=packing))
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        if not is_exact:
            new.copy_(value.detach())
        self.stored, self._settings = new.stored, new._settings

    @property
    def storage_dtype(self) -> torch.dtype:
        """How the values are stored: ``torch.bfloat16``, ``float16``, ``int8`` or ``int4``."""
        return (self._settings.packing or self.stored).dtype

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes really stored."""
        return self.stored.nbytes

    def element_size(self) -> int:
        """Return the bytes really stored for each element, which is given as 1 for packed rows."""
        return self.stored.element_size()

    def tolist(self) -> Any:
        """Return the values as nested lists."""
        return values_of(self, working_dtype(self)).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Return a read-only copy, since a write to it could not reach the storage."""
        array = values_of(self, copy=True).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **_: object) -> Any:
        raise BufferError(f"an SRTensor has no {self.dtype} memory to export; export its .stored instead")

    def share_memory_(self) -> "SRTensor":
        """Move the values, and the step that keys their noise, to shared memory."""
        self.stored.share_memory_()
        self._stream.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Return whether the values are in shared memory."""
        return self.stored.is_shared()


def wrap(stored: Tensor, stream: Tensor, settings: Settings) -> SRTensor:
    """Make an ``SRTensor`` from parts that are known to be sound."""
    if torch.is_inference_mode_enabled() and not stored.is_inference():
        # A view of a normal tensor must be a normal tensor, whatever the mode.
        with torch.inference_mode(False):
            return wrap(stored, stream, settings)
    if settings[:2] not in _DTYPES_IN_USE:
        for install in _INSTALLERS:
            install(settings)
        _DTYPES_IN_USE.add(settings[:2])
    kind, place = SRTensor, (stored.shape, stored.stride(), stored.storage_offset())
    if settings.packing is not None:
        kind, place = _PACKED[0], settings.packing.place_of(stored)
    tensor = make_wrapper_subclass(kind, *place, dtype=settings.dtype, device=stored.device)
    tensor.stored, tensor._stream, tensor._settings = stored, stream, settings
    return tensor


def stand_in(tensor: SRTensor) -> Tensor:
    """Return a plain tensor whose assignment to an ``SRTensor``'s ``data`` assigns ``tensor``."""
    plain = tensor.stored.detach()
    vars(plain)["stands_for"] = tensor
    return plain


def storage_of(tensor: Tensor) -> Tensor:
    """Return the plain tensor that holds the values of ``tensor``."""
    return tensor.stored if isinstance(tensor, SRTensor) else tensor


def storage_dtype_of(tensor: Tensor) -> torch.dtype:
    """Return how any tensor's values are stored."""
    return tensor.storage_dtype if isinstance(tensor, SRTensor) else tensor.dtype


def packing_of(tensor: Tensor) -> Packing | None:
    """Return the packing of a tensor of packed rows, and ``None`` for any other."""
    return tensor._settings.packing if isinstance(tensor, SRTensor) else None


def values_of(tensor: SRTensor, dtype: torch.dtype | None = None, copy: bool = False) -> Tensor:
    """Return the values as a plain tensor, by default of the reported dtype. It may be the storage itself."""
    if (packing := tensor._settings.packing) is None:
        return tensor.stored.to(dtype or tensor.dtype, copy=copy)
    return within(packing, decode_rows(tensor.stored, packing.width).to(dtype or tensor.dtype))


def decoded(tensor: SRTensor, rows: Tensor) -> Tensor:
    """Return, in its working dtype, the values of ``rows``, which are stored as those of ``tensor`` are."""
    packing = tensor._settings.packing
    return (rows if packing is None else decode_rows(rows, packing.width)).to(working_dtype(tensor))


def store_(
    target: SRTensor, destination: Tensor, exact: Tensor, position: int = 0, by_value: bool = True
) -> None:
    """Round ``exact`` into ``destination``, by the rule of ``target``. Advance its stream afterwards."""
    if target._settings.packing is not None:
        encode_rows_(
            destination, exact, target._stream, target._settings.origin + position, target._settings.nearest
        )
    elif target._settings.nearest:
        destination.copy_(exact)
    else:
        ops.round_(destination, exact, target._stream, target._settings.origin + position, by_value)


def refuse_torchscript() -> None:
    """Raise, since TorchScript would save the wrapper's empty storage in place of the values."""
    raise RuntimeError(
        "TorchScript cannot hold an SRTensor; use lowprec.freeze(model), or lowprec.dequantize_(model)"
    )


def _refuse_lowering(weight: Tensor) -> None:
    """torch would ask for a gradient of the noise stream, and ONNX has none of our ops."""
    if isinstance(weight, SRTensor) and (
        weight.requires_grad or packing_of(weight) or torch.onnx.is_in_onnx_export()
    ):
        raise RuntimeError(
            "a program with an SRTensor cannot go on to AOTInductor or ONNX; export lowprec.freeze(model)"
        )


def for_packed_rows(kind: _Class) -> _Class:
    """Register the class that ``wrap`` gives to rows of 8 and 4 bits."""
    _PACKED[:] = [kind]
    return kind


def on_first_use(install: Callable[[Settings], None]) -> Callable[[Settings], None]:
    """Have ``install(settings)`` add to torch, before the first tensor with each pair of dtypes exists."""
    _INSTALLERS.append(install)
    for dtypes in list(_DTYPES_IN_USE):
        install(Settings(*dtypes))  # type: ignore[arg-type]
    return install


def _rebuild(
    stored: Tensor, stream: Tensor, settings: tuple[Any, ...], requires_grad: bool, attributes: dict[str, Any]
) -> SRTensor:
    """Unpickle an ``SRTensor``.

    Saved files call ``lowprec.tensor.subclass._rebuild``, so it must never move or change its arguments.
    """
    tensor = wrap(stored, pickling.checked_stream(stream), Settings(*settings))
    pickling.restore_(tensor, requires_grad, attributes)
    return tensor


# A file may hold the first SRTensor of a process, so this cannot wait for one.
torch.serialization.add_safe_globals([_rebuild])
