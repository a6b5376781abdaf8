"""Which delta each tensor of a serving copy has had last. A ZCH table keeps that in its index."""

from typing import NamedTuple

from torch import Tensor, nn

from lowprec.integrations.autograd import version_of
from lowprec.io.model_parts import ModelParts, is_sharded, walk
from lowprec.io.position import Position
from lowprec.tables.optimizer_state import plain

_POSITIONS = "_lowprec_positions"


class _Noted(NamedTuple):
    position: Position
    address: int
    version: int


class Follower(NamedTuple):
    """A parameter or buffer, and the module that has it under ``name``."""

    module: nn.Module
    name: str
    tensor: Tensor

    @property
    def position(self) -> Position:
        """None is left once it has been loaded or written to. A move or a copy is no write."""
        noted = vars(self.module).get(_POSITIONS, {}).get(self.name)
        if noted is None:
            return Position()
        is_written = noted.address == plain(self.tensor).data_ptr() and noted.version != version_of(
            self.tensor
        )
        is_renormed = getattr(self.module, "max_norm", None) is not None  # which any lookup writes
        return Position() if is_written and not is_renormed else noted.position

    def move_to(self, position: Position) -> None:
        if _POSITIONS not in vars(self.module):
            if not position.marks:
                return
            vars(self.module)[_POSITIONS] = {}
            self.module.register_load_state_dict_pre_hook(_forget)
        noted = _Noted(position, plain(self.tensor).data_ptr(), version_of(self.tensor))
        vars(self.module)[_POSITIONS] = vars(self.module)[_POSITIONS] | {self.name: noted}


def followers_in(parts: ModelParts) -> dict[str, Follower]:
    """Return the tensors of a model that a delta can write, by key."""
    owners: dict[int, Follower] = {}
    for _, module in walk(parts.root):
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            owners.setdefault(id(tensor), Follower(module, name, tensor))
    return {key: owners[id(t)] for key, t in parts.tensors.items() if id(t) in owners and not is_sharded(t)}


def _forget(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    positions = vars(module)[_POSITIONS]
    vars(module)[_POSITIONS] = {
        name: noted for name, noted in positions.items() if prefix + name not in state
    }
