"""Taking tables out of ``DistributedDataParallel``'s buckets, and hearing when it would have synced them.

DDP's constructor is patched, to list the tables among the parameters that it ignores. A DDP that has tables
then gets its own ``forward``, ``join_hook`` and ``reducer``. Any other is left as torch built it.
"""

import contextlib
import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.hooks import RemovableHandle

from lowprec.integrations.autograd import active_ddp, after_backward, backward_pass_id
from lowprec.integrations.compiler import disable_dynamo
from lowprec.integrations.patching import attribute, wrap_method
from lowprec.integrations.private_names import private
from lowprec.integrations.tensors import no_subclass_functions

_FEATURE = "tables under DistributedDataParallel"
_IGNORED, _PLACEHOLDER = "_ddp_params_and_buffers_to_ignore", "_lowprec_placeholder"

_current_node = private("torch._C._current_autograd_node", _FEATURE)


class Wrapping(NamedTuple):
    """A DDP that is about to be built."""

    module: nn.Module
    ignored: set[str]  # the names that the user has told it to ignore
    parameters: dict[str, Tensor]  # the rest
    group: "dist.ProcessGroup"
    obstacle: str  # an option under which no table can leave its buckets
    is_copy: bool  # of a DDP, so that the ranks' weights are alike already

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device


class ReplicatedTables(Protocol):
    """What keeps the tables the same on every rank. See ``lowprec.distributed.replicas``."""

    has_inputs: bool

    @property
    def weights(self) -> list[Tensor]: ...
    @property
    def has_zch(self) -> bool: ...
    @property
    def is_admitting(self) -> bool: ...
    def copy_from(self, source: int) -> None: ...
    def begin_forward(self) -> None: ...
    def catch_up(self) -> None: ...
    def report_failure(self) -> None: ...
    def end_forward(self) -> None: ...
    def average_gradients(self, among_present: bool = False) -> None: ...


TakeTables = Callable[[Wrapping], ReplicatedTables | None]


def patch_constructor(take_tables: TakeTables) -> None:
    """Show each new DDP to ``take_tables``, and have it leave the weights of the result to that result."""

    def wrapper(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def __init__(ddp: DDP, /, *args: object, **kwargs: object) -> None:
            options = inspect.signature(build).bind(ddp, *args, **kwargs).arguments
            if (wrapping := _wrapping(options)) is None or (replicas := take_tables(wrapping)) is None:
                return build(ddp, *args, **kwargs)
            with _hiding(wrapping, replicas.weights):
                build(ddp, *args, **kwargs)
            return _attach(ddp, wrapping, replicas, take_tables)

        return __init__

    wrap_method(DDP, "__init__", wrapper, _FEATURE)


def _wrapping(options: Mapping[str, Any]) -> Wrapping | None:
    """Read the arguments of DDP's constructor. Return None if it is going to refuse them."""
    module, mesh = options["module"], options.get("device_mesh")
    if not isinstance(module, nn.Module) or (mesh is not None and mesh.ndim != 1):
        return None
    group = options.get("process_group") or (dist.group.WORLD if mesh is None else mesh.get_group(0))
    ignored = set(getattr(module, _IGNORED, ()))
    parameters = _parameters(module, ignored)
    if not isinstance(group, dist.ProcessGroup) or not any(p.requires_grad for p in parameters.values()):
        return None
    compile_mode = private("torch._dynamo.utils.get_optimize_ddp_mode", _FEATURE)()
    obstacles = {
        "mixed_precision": options.get("mixed_precision") is not None,
        "delay_all_reduce_named_params": options.get("delay_all_reduce_named_params"),
        "optimize_ddp='python_reducer'": compile_mode == "python_reducer",
        "an optimizer in the backward pass": any(
            hasattr(parameter, "_in_backward_optimizers") for parameter in parameters.values()
        ),
    }
    obstacle = next((name for name, is_set in obstacles.items() if is_set), "")
    return Wrapping(module, ignored, parameters, group, obstacle, is_copy=False)


def _parameters(module: nn.Module, ignored: Collection[str]) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module.named_parameters() if name not in ignored}


@contextlib.contextmanager
def _hiding(wrapping: Wrapping, weights: list[Tensor]) -> Iterator[set[str]]:
    """Have a DDP that is built in the block ignore ``weights`` too. Yield every name that it ignores."""
    module, ignored = wrapping.module, wrapping.ignored
    taken, before = set(map(id, weights)), vars(module).get(_IGNORED)
    names = {name for name, each in module.named_parameters(remove_duplicate=False) if id(each) in taken}
    names |= {f".{name}" for name in names if "." not in name}  # DDP spells the root's own both ways
    vars(module)[_IGNORED] = ignored | names
    if not any(parameter.requires_grad for parameter in _parameters(module, ignored | names).values()):
        # DDP cannot be built with no parameter to sync.
        module.register_parameter(_PLACEHOLDER, nn.Parameter(torch.zeros(1, device=wrapping.device)))
    try:
        yield ignored | names
    finally:
        if hasattr(module, _PLACEHOLDER):
            delattr(module, _PLACEHOLDER)
        del vars(module)[_IGNORED]
        if before is not None:
            vars(module)[_IGNORED] = before


def _attach(ddp: DDP, wrapping: Wrapping, replicas: ReplicatedTables, take_tables: TakeTables) -> None:
    own = _TableSync(ddp, wrapping, replicas, take_tables)
    vars(ddp)["_lowprec_tables"] = own
    copyreg.pickle(type(ddp), _reduce)
    if wrapping.group.size() > 1:
        vars(ddp).update(forward=own.forward, join_hook=own.join_hook, reducer=_Reducer(ddp.reducer, own))


def _reduce(ddp: DDP) -> Any:
    """Tell ``pickle`` and ``copy`` to give a copy of a DDP replicas of its own."""
    if (own := vars(ddp).get("_lowprec_tables")) is None:
        return ddp.__reduce_ex__(2)
    left_out = {"_lowprec_tables", "forward", "join_hook"}
    state = {name: value for name, value in ddp.__getstate__().items() if name not in left_out}
    return _rebuild, (type(ddp), state, own.ignored, own.take_tables)


def _rebuild(kind: type[DDP], state: dict[str, Any], ignored: set[str], take_tables: TakeTables) -> DDP:
    ddp, module = kind.__new__(kind), state["_modules"]["module"]
    group: Any = dist.group.WORLD  # DDP can be copied with no other
    wrapping = Wrapping(module, ignored, _parameters(module, ignored), group, "", is_copy=True)
    replicas = take_tables(wrapping)
    with _hiding(wrapping, [] if replicas is None else replicas.weights) as names:
        ddp.__setstate__(state | {"parameters_to_ignore": names})
    if replicas is not None:
        _attach(ddp, wrapping, replicas, take_tables)
    return ddp


class _TableSync:
    """Takes the replicas through one DDP's forward and backward passes.

    It refers to the DDP weakly, since a cycle would keep a model's memory until the next collection.
    """

    def __init__(
        self, ddp: DDP, wrapping: Wrapping, replicas: ReplicatedTables, take_tables: TakeTables
    ) -> None:
        self._ddp, self.replicas, self.take_tables = weakref.ref(ddp), replicas, take_tables
        self.ignored = wrapping.ignored
        taken = set(map(id, replicas.weights))
        others = [
            each for each in wrapping.parameters.values() if each.requires_grad and id(each) not in taken
        ]
        self.has_buckets, self._is_due, self._queued_in = bool(others), False, -1
        self._hooks: list[tuple[Node, RemovableHandle]] = []
        if wrapping.group.size() > 1:
            # A rank may not use any table, so the other parameters must tell of its backward pass too.
            weakref.finalize(self, _remove, self._watch(_accumulators(others)))

    @property
    def ddp(self) -> Any:
        if (ddp := self._ddp()) is None:
            raise RuntimeError("this method's DistributedDataParallel is gone; keep a reference to it")
        return ddp

    @disable_dynamo(recursive=False)  # torch.compile must still see the model
    def forward(self, *args: object, **kwargs: object) -> object:
        ddp = self.ddp
        self.begin_forward(torch.is_grad_enabled() and ddp.require_backward_grad_sync)
        try:
            output = type(ddp).forward(ddp, *args, **kwargs)
            _uncompiled(self.replicas.catch_up)
            return output
        except Exception as error:
            if "exhausted inputs" not in str(error):  # `Join` raises that on every rank by itself
                _uncompiled(self.replicas.report_failure)
            raise
        finally:
            _uncompiled(self.replicas.end_forward)

    @disable_dynamo
    def begin_forward(self, will_sync: bool) -> None:
        ddp, replicas = self.ddp, self.replicas
        hooks = attribute(ddp, "_comm_hooks", _FEATURE)
        if any("_hook_then_optimizer" in getattr(hook, "__qualname__", "") for hook, _ in hooks):
            raise RuntimeError(
                "an optimizer that is fused into DistributedDataParallel's buckets would never step "
                "lowprec's tables, which are not in them; call an optimizer's step() after the backward pass"
            )
        # A rank whose tables are in eval mode, in a model that trains, may have peers whose tables are not.
        if replicas.is_admitting or (replicas.has_zch and will_sync and ddp.module.training):
            replicas.begin_forward()

    def join_hook(self, **options: object) -> JoinHook:
        return _JoinHook(self, type(self.ddp).join_hook(self.ddp, **options))

    def expect_backward(self) -> None:
        """Have the next backward pass end by averaging the tables' gradients."""
        if active_ddp() is self.ddp:  # it will run inside the forward pass, as Lightning's manual one does
            self.replicas.catch_up()
        _remove(self._hooks)
        self._is_due = True
        self._hooks = self._watch(_accumulators(self.replicas.weights))  # one that has grown has a new node

    def _watch(self, nodes: Iterable[Node]) -> list[tuple[Node, RemovableHandle]]:
        method = weakref.WeakMethod(self._on_gradient)

        def hook(_: object) -> None:
            if on_gradient := method():
                on_gradient()

        return [(node, node.register_prehook(hook)) for node in nodes]

    def _on_gradient(self) -> None:
        if self._is_due and self._queued_in != backward_pass_id():
            self._queued_in = backward_pass_id()
            # Queueing twice puts it after DDP's own callbacks, one of which may start collectives.
            after_backward(functools.partial(after_backward, self._on_end))

    @disable_dynamo
    def _on_end(self) -> None:
        outer = _current_node()  # a reentrant checkpoint's pass runs inside a node of the real one
        if outer is not None and (later := [node for node, _ in outer.next_functions if node is not None]):
            self._hooks += self._watch(later)
        elif self._is_due:
            _remove(self._hooks)
            self._is_due, self._hooks = False, []
            self.replicas.average_gradients(not getattr(self.ddp, "_divide_by_initial_world_size", True))


class _Reducer:
    """DDP's reducer, but for ``prepare_for_backward``, which is what makes it sync the next backward pass.

    DDP calls that after a forward pass. Lightning, accelerate and torch's pipelines also call it by hand.
    """

    def __init__(self, reducer: "dist.Reducer", tables: _TableSync) -> None:
        self._reducer, self._tables = reducer, tables

    def __getattr__(self, name: str) -> object:
        return getattr(self._reducer, name)

    @disable_dynamo
    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        tables, ddp = self._tables, self._tables.ddp
        tables.expect_backward()
        if not tables.has_buckets and attribute(ddp, "_join_config", _FEATURE).enable:
            _call(self._reducer, "_push_all_rebuilt_params")  # as a rank that has run out of inputs does
        if tables.has_buckets or ddp.static_graph:
            self._reducer.prepare_for_backward(outputs)


class _JoinHook(JoinHook):
    """What a rank that has run out of inputs does: DDP's collectives, with the replicas' between them."""

    def __init__(self, tables: _TableSync, stock: JoinHook) -> None:
        super().__init__()
        self._tables, self._stock = tables, stock

    def main_hook(self) -> None:
        ddp, replicas = self._tables.ddp, self._tables.replicas
        _call(ddp.reducer, "_rebuild_buckets")
        _call(ddp, "_check_and_sync_module_buffers")
        will_sync = _call(ddp, "_check_global_requires_backward_grad_sync", is_joined_rank=True)
        ddp.require_forward_param_sync, replicas.has_inputs = will_sync, False
        try:
            self._tables.begin_forward(will_sync)
            replicas.catch_up()
            if will_sync and self._tables.has_buckets:
                _call(ddp, "_match_all_reduce_for_bwd_pass")
                if ddp.find_unused_parameters:
                    _call(ddp, "_match_unused_params_allreduce")
            if will_sync:
                replicas.average_gradients()
                _call(ddp.reducer, "_push_all_rebuilt_params")
        finally:
            replicas.end_forward()
            replicas.has_inputs = True

    def post_hook(self, is_last_joiner: bool) -> None:
        self._stock.post_hook(is_last_joiner)
        self._tables.replicas.copy_from(attribute(self._tables.ddp, "_authoritative_rank", _FEATURE))


@disable_dynamo
def _uncompiled(function: Callable[[], None]) -> None:
    function()


def _call(owner: object, name: str, **kwargs: object) -> Any:
    return attribute(owner, name, _FEATURE)(**kwargs)


def _accumulators(parameters: Iterable[Tensor]) -> list[Node]:
    with no_subclass_functions():
        return [get_gradient_edge(each).node for each in parameters if each.requires_grad]


def _remove(hooks: list[tuple[Node, RemovableHandle]]) -> None:
    for _, handle in hooks:
        handle.remove()
