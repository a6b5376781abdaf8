"""Taking tables out of ``DistributedDataParallel``'s buckets, and hearing when it would have synced them.

DDP has no public way to leave a parameter to someone else, so a few of its methods are wrapped. They
pass straight on for a model that has no table of ours.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowprec._checks import warn
from lowprec.compat.compiler import disable_dynamo
from lowprec.compat.distributed import replicated_parameters
from lowprec.compat.engine import after_backward, backward_pass_id
from lowprec.compat.hooks import attribute, once, wrap_method
from lowprec.compat.names import missing, private
from lowprec.compat.tensors import no_subclass_functions

_FEATURE = "tables under DistributedDataParallel"
_NAMES, _LINK = "_lowprec_names", "_lowprec_link"

_current_node = private("torch._C._current_autograd_node", _FEATURE)


class Keeper(Protocol):
    """Keeps some of a DDP's parameters the same on every rank. With one rank, it is never called."""

    weights: Sequence[Tensor]

    def copy_from(self, rank: int) -> None:
        """Give every rank the tables of one."""

    def begin_forward(self, will_sync: bool) -> None: ...

    def catch_up(self) -> None:
        """Do what other ranks are doing in their forward passes, before DDP's next collective."""

    def end_forward(self, has_failed: bool) -> None: ...

    def average(self, among_present: bool) -> None:
        """Average the gradients: over all ranks, or over those that have not run out of inputs."""

    def shadow_forward(self, will_sync: bool) -> None:
        """Stand in for a forward pass, on a rank that has run out of inputs under ``Join``."""

    def shadow_backward(self) -> None: ...


# Given a DDP, the ids of the parameters that it syncs, and what option stands in the way, if one does.
Adopter = Callable[[DistributedDataParallel, set[int], str], Keeper | None]

_ADOPTERS: dict[Adopter, int] = {}
_ADOPTED: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def offer_models(adopter: Adopter, priority: int) -> None:
    """Offer each new DDP to ``adopter``, unless one of a higher priority has taken it."""
    _ADOPTERS[adopter] = priority
    if dist.is_available():
        once(_wrap_all)


class _Link:
    """Ties a keeper to its DDP, and has it average at the end of the backward pass that DDP syncs."""

    def __init__(self, ddp: DistributedDataParallel, keeper: Keeper, others: list[Tensor]) -> None:
        self.keeper, self.has_buckets, self.is_alone = keeper, bool(others), ddp.process_group.size() == 1
        self._is_due, self._among_present, self._queued_in = False, False, -1
        self._hooks: list[Any] = []
        # A rank may not use any table, so the other parameters must tell of its backward pass too.
        weakref.finalize(self, _remove, [] if self.is_alone else self._watch(_accumulators(others)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the DDP makes its own

    def expect_backward(self, ddp: DistributedDataParallel) -> None:
        self.keeper.catch_up()
        self._is_due, self._among_present = True, not getattr(ddp, "_divide_by_initial_world_size", True)
        _remove(self._hooks)
        self._hooks = self._watch(_accumulators(self.keeper.weights))  # one that has grown has a new node

    def _watch(self, nodes: Iterable[Any]) -> list[Any]:
        method = weakref.WeakMethod(self._on_gradient)

        def hook(_: Any) -> None:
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
            self.keeper.average(self._among_present)


def _accumulators(parameters: Iterable[Tensor]) -> list[Any]:
    with no_subclass_functions():
        return [torch.autograd.graph.get_gradient_edge(p).node for p in parameters if p.requires_grad]


def _remove(hooks: list[Any]) -> None:
    for _, handle in hooks:
        handle.remove()


def _link_of(ddp: DistributedDataParallel) -> _Link | None:
    link = vars(ddp).get(_LINK)
    return None if link is None or link.is_alone else link


def _wrap_all() -> None:
    wrappers = (
        (DistributedDataParallel, "_build_params_for_reducer", _choose_parameters),
        (DistributedDataParallel, "_build_debug_param_to_name_mapping", _name_parameters),
        (DistributedDataParallel, "_run_ddp_forward", _forward),
        (dist.Reducer, "prepare_for_backward", _prepare_for_backward),
        (DistributedDataParallel, "_check_global_requires_backward_grad_sync", _shadow_forward),
        (DistributedDataParallel, "_match_all_reduce_for_bwd_pass", _shadow_buckets),
        (DistributedDataParallel, "_match_unused_params_allreduce", _shadow_unused),
        (DistributedDataParallel, "_sync_final_model", _end_join),
    )
    if lost := [
        f"{owner.__module__}.{owner.__name__}.{n}" for owner, n, _ in wrappers if not hasattr(owner, n)
    ]:
        # Tables work without DDP. Under it, converted ones stay in its buckets and ZCH ones refuse to train.
        warn(str(missing(lost[0], _FEATURE)))
        return
    for owner, name, replacement in wrappers:
        wrap_method(owner, name, functools.partial(_wrapper, replacement), _FEATURE)


def _wrapper(replacement: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    # Only these frames are kept from torch.compile: it must still see the model that they call.
    replacement = disable_dynamo(replacement, recursive=False)

    @functools.wraps(method)
    def wrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(method, self, *args, **kwargs)

    return disable_dynamo(wrapped, recursive=False)


def _choose_parameters(method: Any, ddp: Any) -> Any:
    """DDP asks this when it is built, before its first collective, and again when it is copied."""
    is_copy, ignored = _NAMES in vars(ddp), ddp.parameters_to_ignore - vars(ddp).get(_NAMES, set())
    delayed = attribute(ddp, "_delay_all_reduce_params", _FEATURE)
    synced = [p for name, p in ddp.module.named_parameters() if name not in ignored] + delayed
    adopters = sorted(_ADOPTERS, key=_ADOPTERS.__getitem__, reverse=True)
    keepers = (adopt(ddp, set(map(id, synced)), _obstacle(ddp, synced)) for adopt in adopters)
    if (keeper := next(filter(None, keepers), None)) is None:
        return method(ddp)
    taken = set(map(id, keeper.weights))
    names = {name for name, p in ddp.module.named_parameters(remove_duplicate=False) if id(p) in taken}
    names |= {f".{name}" for name in names if "." not in name}  # DDP spells the root's own both ways
    ddp.parameters_to_ignore = ignored | names
    ddp._module_parameters = [p for p in replicated_parameters(ddp) if id(p) not in taken]
    parameters, are_sparse = method(ddp)
    vars(ddp).update({_NAMES: names, _LINK: _Link(ddp, keeper, parameters)})
    _ADOPTED.add(ddp)
    if not is_copy and _link_of(ddp):
        keeper.copy_from(0)
    if not parameters:  # DDP cannot be built with none
        return [nn.Parameter(torch.zeros(1, device=ddp.device))], [False]
    return parameters, are_sparse


def _obstacle(ddp: Any, parameters: list[Tensor]) -> str:
    """Return an option under which DDP takes another course than the one that is followed here."""
    options = {
        "mixed_precision": ddp.mixed_precision is not None,
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "optimize_ddp='python_reducer'": getattr(ddp, "_use_python_reducer", False),
        "an optimizer in the backward pass": any(hasattr(p, "_in_backward_optimizers") for p in parameters),
    }
    return next((name for name, is_set in options.items() if is_set), "")


def _name_parameters(method: Any, ddp: Any, parameters: list[Tensor]) -> Any:
    link = vars(ddp).get(_LINK)
    return method(ddp, parameters) if link is None or link.has_buckets else {0: "placeholder"}


def _forward(method: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (link := _link_of(ddp)) is None:
        return method(ddp, *args, **kwargs)
    _begin_forward(ddp, link)
    has_failed = False
    try:
        output = method(ddp, *args, **kwargs)
        _eagerly(link.keeper.catch_up)
        return output
    except Exception:
        has_failed = True
        raise
    finally:
        _eagerly(link.keeper.end_forward, has_failed)


@disable_dynamo
def _begin_forward(ddp: Any, link: _Link) -> None:
    if any("_hook_then_optimizer" in getattr(hook, "__qualname__", "") for hook, _ in ddp._comm_hooks):
        raise RuntimeError(
            "an optimizer that is fused into DistributedDataParallel's buckets would never step lowprec's "
            "tables, which are not in them; call an optimizer's step() after the backward pass"
        )
    link.keeper.begin_forward(torch.is_grad_enabled() and ddp.require_backward_grad_sync)


@disable_dynamo
def _eagerly(call: Callable[..., None], *args: Any) -> None:
    call(*args)


def _prepare_for_backward(method: Any, reducer: Any, *args: Any) -> None:
    """This is what makes DDP sync the next backward pass. Lightning calls it by hand."""
    if _expect_backward(reducer):
        method(reducer, *args)


@disable_dynamo
def _expect_backward(reducer: Any) -> bool:
    """Return whether the reducer has gradients of its own to expect."""
    ddp: Any = next((each for each in list(_ADOPTED) if vars(each).get("reducer") is reducer), None)
    if ddp is None or (link := _link_of(ddp)) is None:
        return True
    link.expect_backward(ddp)
    if not link.has_buckets and ddp._join_config.enable:
        reducer._push_all_rebuilt_params()  # as a rank that has run out of inputs does
    return link.has_buckets or ddp.static_graph


def _shadow_forward(method: Any, ddp: Any, is_joined_rank: bool) -> Any:
    will_sync = method(ddp, is_joined_rank)
    if is_joined_rank and (link := _link_of(ddp)):
        link.keeper.shadow_forward(will_sync)
    return will_sync


def _shadow_buckets(method: Any, ddp: Any) -> None:
    _shadow(method, ddp, is_last=not ddp.find_unused_parameters)


def _shadow_unused(method: Any, ddp: Any) -> None:
    _shadow(method, ddp, is_last=True)


def _shadow(method: Any, ddp: Any, is_last: bool) -> None:
    link = _link_of(ddp)
    if link is None or link.has_buckets:
        method(ddp)
    if link is not None and is_last:
        link.keeper.shadow_backward()


def _end_join(method: Any, ddp: Any, is_last_joiner: bool) -> None:
    method(ddp, is_last_joiner)
    if link := _link_of(ddp):
        link.keeper.copy_from(attribute(ddp, "_authoritative_rank", _FEATURE))
