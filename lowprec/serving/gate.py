"""Keeping a frozen model's requests apart from its loads, so that each answer comes from one version."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lowprec.integrations.exporting import copy_of_modules
from lowprec.serving.undo import undone_on_error
from lowprec.tables.concurrency.lock import PAUSE


class Gate:
    """A model's ``load_state_dict``. It waits for the requests under way, and new ones wait for it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep the tables until the next collection
        self._hooks: list[int] = []
        self._open()

    @staticmethod
    def install(model: nn.Module) -> None:
        """Put a gate on ``model``, unless it has one."""
        if "load_state_dict" not in vars(model):
            gate = Gate(model)
            enter = model.register_forward_pre_hook(gate.enter, prepend=True)
            gate._hooks = [enter.id, model.register_forward_hook(gate.leave, always_call=True).id]
            vars(model).update(load_state_dict=gate, __prepare_scriptable__=gate.without)

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, (self._owner(),), {"_hooks": self._hooks}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._owner()
        with self.closed(), undone_on_error(model, is_in_place=not kwargs.get("assign")):
            return type(model).load_state_dict(model, *args, **kwargs)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Wait for other threads' requests, and keep their next ones waiting."""
        with self._current_turn():
            while self._serving - {threading.get_ident()}:
                time.sleep(PAUSE)
            yield

    def enter(self, *_: object) -> None:
        """Begin a request."""
        if not torch.compiler.is_compiling() and threading.get_ident() not in self._serving:
            with self._current_turn():
                self._serving.add(threading.get_ident())

    def leave(self, *_: object) -> None:
        """End it."""
        if not torch.compiler.is_compiling():
            self._serving.discard(threading.get_ident())

    def without(self) -> nn.Module:
        """Return a copy of the model for TorchScript, which would compile the hooks."""
        twin = copy_of_modules(self._owner(), self._hooks)
        del vars(twin)["load_state_dict"], vars(twin)["__prepare_scriptable__"]
        return getattr(twin, "__prepare_scriptable__", lambda: twin)()

    def _owner(self) -> nn.Module:
        if (model := self._model()) is None:
            raise RuntimeError("this is a shallow copy of a frozen model that is gone; use copy.deepcopy")
        return model

    def _open(self) -> None:
        self._process, self._turn, self._serving = os.getpid(), threading.RLock(), set[int]()

    def _current_turn(self) -> "threading.RLock":
        if self._process != os.getpid():  # a fork has none of its parent's other threads
            self._open()
        return self._turn
