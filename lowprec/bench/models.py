"""Small recommenders. Each gets vectors that are already looked up, so it works with every method."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

_TEMPERATURE = 0.15
_ITEM_POWER = 0.6


class Shape(NamedTuple):
    """What a model is built for, as a named tuple.

    Attributes:
        features: The number of id columns.
        dense: The number of number columns.
        dim: The width of a vector.
    """

    features: int
    dense: int
    dim: int


class Batch(NamedTuple):
    """A model's input, as a named tuple. The model returns one logit for each event.

    A model with an attribute ``history = n`` also gets the last ``n`` items that each event's user
    liked in earlier batches, newest first, from the item's table.

    Attributes:
        vectors: ``(events, features, dim)``, with zeros for an empty or missed id.
        dense: ``(events, dense)``, as ``sign(x) * log(1 + abs(x))``, with zero for an empty field.
        history: ``(events, n, dim)``.
        has_history: ``(events, n)``: which of those places are filled.
    """

    vectors: Tensor
    dense: Tensor
    history: Tensor
    has_history: Tensor


class Factor(nn.Module):
    """A factorisation machine. The first element of each vector is its id's bias."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))
        self.slopes = nn.Parameter(torch.zeros(shape.dense))

    def forward(self, batch: Batch) -> Tensor:
        factors = batch.vectors[:, :, 1:]
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1) / 2
        return self.bias + batch.vectors[:, :, 0].sum(1) + pairs + batch.dense @ self.slopes


class DLRM(nn.Module):
    """An MLP over the products of all pairs of vectors, one of which is made from the numbers.

    With no numbers that one is a learned constant, through which an id can have a bias.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.bottom = _mlp(shape.dense + 1, 64, shape.dim)
        self.pairs = tuple(torch.triu_indices(shape.features + 1, shape.features + 1, 1))
        self.top = _mlp(shape.dim + len(self.pairs[0]), 64, 1)

    def forward(self, batch: Batch) -> Tensor:
        summary = self.bottom(nn.functional.pad(batch.dense, (0, 1), value=1.0))
        vectors = torch.cat([summary[:, None], batch.vectors], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([summary, products], 1)).squeeze(1)


class Attention(nn.Module):
    """The item attends over the user's history, and an MLP scores what it finds beside all the vectors."""

    history = 8

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.query = nn.Linear(shape.dim, shape.dim)
        self.positions = nn.Parameter(torch.zeros(self.history, shape.dim))
        self.top = _mlp((shape.features + 2) * shape.dim + shape.dense, 64, 1)

    def forward(self, batch: Batch) -> Tensor:
        item = batch.vectors[:, 1]
        scores = ((batch.history + self.positions) * self.query(item)[:, None]).sum(2) / math.sqrt(
            item.shape[1]
        )
        # A finite mask leaves an empty history with even weights over vectors of zeros.
        weights = scores.masked_fill(~batch.has_history, -1e9).softmax(1)
        found = (weights[:, :, None] * batch.history).sum(1)
        return self.top(torch.cat([batch.vectors.flatten(1), found, found * item, batch.dense], 1)).squeeze(1)


class TwoTower(nn.Module):
    """For retrieval. A score is the product of a user's and an item's vectors, so all is in the tables.

    It is close to a cosine over a temperature. But an item keeps a little of its length, which can then
    stand for its popularity.
    """

    def __init__(self, items: int) -> None:
        super().__init__()
        self._items = items

    def forward(self, users: Tensor, items: Tensor, negatives: Tensor, is_own_item: Tensor) -> Tensor:
        """Return each event's loss: the softmax of its item among all, for which the negatives stand."""
        users = _shrunk(users, 1) / _TEMPERATURE
        own = (users * self.scaled_items(items)).sum(1)
        # A finite mask keeps the gradient finite where every negative is the event's own item.
        others = (users @ self.scaled_items(negatives).T).masked_fill_(is_own_item, -1e4)
        return nn.functional.softplus(others.logsumexp(1) + math.log(self._items / len(negatives)) - own)

    @staticmethod
    def scaled_items(items: Tensor) -> Tensor:
        """Return the vectors by whose products with a user's the items are ranked."""
        return _shrunk(items, _ITEM_POWER)


MODELS: dict[str, Callable[[Shape], nn.Module]] = {"factor": Factor, "dlrm": DLRM, "attention": Attention}


def _shrunk(vectors: Tensor, power: float) -> Tensor:
    """Divide vectors by a power of their lengths. Zeros, which an id with no row reads, stay zeros."""
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-12) ** (-power / 2)


def _mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
