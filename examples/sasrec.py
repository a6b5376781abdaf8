"""SASRec on a ZCH table: ``python examples/sasrec.py reviews.txt``.

The model is that of Kang and McAuley, "Self-Attentive Sequential Recommendation" (ICDM 2018). Each line of
the file is ``user item``, in time order within each user. Items are any int64 numbers but -1, and go into the
table as they are. ``--table fp32`` trains the same model on an ``nn.Embedding`` with Adam, for comparison.

A user's last item is the test, and the one before it chooses the epoch. Each is ranked against 100 items that
the user never had.
"""

import argparse
import copy
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lowprec

PAD = -1
NEGATIVES, CUTOFF = 100, 10
DTYPES = {"int8": torch.int8, "int4": torch.int4, "bf16": torch.bfloat16}


class Histories(NamedTuple):
    """User ``u`` has ``items[starts[u]:ends[u]]``."""

    items: Tensor
    starts: Tensor
    ends: Tensor

    def of(self, users: Tensor) -> "Histories":
        return Histories(self.items, self.starts[users], self.ends[users])

    def without_last(self, count: int | Tensor) -> "Histories":
        return self._replace(ends=self.ends - count)


class Batch(NamedTuple):
    """Histories side by side in padded rows. Most are short, so a row for each would be mostly padding."""

    items: Tensor
    following: Tensor  # the item that came after each
    positions: Tensor  # a history's last item has the last position
    users: Tensor
    lasts: Tensor  # where each history ends, counting through the rows


class SASRec(nn.Module):
    def __init__(self, items: nn.Module, width: int, length: int, blocks: int, dropout: float) -> None:
        super().__init__()
        self.items, self.positions = items, nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(blocks))
        self.dropout, self.norm, self.scale = nn.Dropout(dropout), nn.LayerNorm(width), width**0.5
        for parameter in self.parameters():  # in a ZCH table, this sets how each new id starts
            if parameter.dim() == 2:
                nn.init.xavier_normal_(parameter)

    def forward(self, batch: Batch) -> Tensor:
        """Return, for each place, the vector whose inner product with an item's scores it as the next."""
        x = self.dropout(self.items(batch.items) * self.scale + self.positions(batch.positions))
        is_visible = (batch.users[:, :, None] == batch.users[:, None, :]).tril()
        for block in self.blocks:
            x = block(x, is_visible)
        return self.norm(x)

    def loss(self, batch: Batch) -> Tensor:
        states, positives = self(batch), self.items(batch.following)
        drawn = self.items.sample(batch.items.numel()).view_as(batch.items)
        negatives = self.items(drawn, insert=False)  # to be drawn is no reason to keep an id
        is_real = batch.items != PAD
        is_own = (drawn[:, :, None] == batch.following[:, None, :]) & (
            batch.users[:, :, None] == batch.users[:, None, :]
        )
        losses = F.softplus(-(states * positives).sum(2))
        losses = losses + F.softplus((states * negatives).sum(2)) * ~is_own.any(2)
        return (losses * is_real).sum() / is_real.sum()


class Block(nn.Module):
    """One head of causal self-attention, and then a feed-forward network."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, is_visible: Tensor) -> Tensor:
        queries, keys, values = self.attention(x).chunk(3, dim=2)
        x = x + self.dropout(F.scaled_dot_product_attention(queries, keys, values, is_visible))
        return x + self.dropout(self.feed_forward(x))


class StockTable(nn.Module):
    """The baseline: an ``nn.Embedding``, with the vocabulary that it needs, behind a ZCH table's methods."""

    def __init__(self, items: Tensor, width: int) -> None:
        super().__init__()
        self.vocabulary = items.unique()
        self.rows = nn.Embedding(len(self.vocabulary), width)

    def forward(self, ids: Tensor, insert: bool = True) -> Tensor:
        return self.rows(self._places(ids)) * self.contains(ids).unsqueeze(-1)

    def contains(self, ids: Tensor) -> Tensor:
        return self.vocabulary[self._places(ids)] == ids

    def _places(self, ids: Tensor) -> Tensor:
        return torch.searchsorted(self.vocabulary, ids).clamp(max=len(self.vocabulary) - 1)

    def sample(self, n: int) -> Tensor:
        return self.vocabulary[torch.randint(len(self.vocabulary), (n,))]

    def topk(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        scores, rows = (queries @ self.rows.weight.T).topk(k)
        return scores, self.vocabulary[rows]

    def stats(self) -> dict[str, int]:
        return {"bytes": self.rows.weight.nbytes}


class Task(NamedTuple):
    """For each history, the item that came next, and then the negatives."""

    histories: Histories
    candidates: Tensor


def read(path: str) -> Histories:
    users, items = torch.from_numpy(np.loadtxt(path, dtype=np.int64, usecols=(0, 1), ndmin=2)).unbind(1)
    if (items == PAD).any():
        raise SystemExit(f"{path} has the item {PAD}, which stands for padding")
    users, order = users.sort(stable=True)
    counts = users.unique_consecutive(return_counts=True)[1]
    return Histories(items[order], counts.cumsum(0) - counts, counts.cumsum(0))


def split(whole: Histories) -> tuple[Histories, Task, Task]:
    """Return what to train on, to validate on and to test on. A user with under three items only trains."""
    is_tested = whole.ends - whole.starts >= 3
    training, tested = whole.without_last(2 * is_tested), whole.of(is_tested)
    if not (training.ends - training.starts >= 2).any() or not is_tested.any():
        raise SystemExit("the histories are too short both to train and to test on")
    catalogue, generator = whole.items.unique().numpy(), np.random.default_rng(0)
    drawn = []
    for start, end in zip(tested.starts.tolist(), tested.ends.tolist(), strict=True):
        own, found = whole.items[start:end].numpy(), catalogue[:0]
        if len(np.unique(own)) == len(catalogue):
            raise SystemExit("a user has had every item, so there is none to rank against")
        while len(found) < 2 * NEGATIVES:
            more = generator.choice(catalogue, 3 * NEGATIVES)
            found = np.concatenate([found, more[(more[:, None] != own).all(1)]])
        drawn.append(found[: 2 * NEGATIVES])
    tasks = []
    for held_out, negatives in zip((2, 1), torch.from_numpy(np.stack(drawn)).chunk(2, dim=1), strict=True):
        known = tested.without_last(held_out)
        tasks.append(Task(known, torch.cat([whole.items[known.ends, None], negatives], dim=1)))
    return training.of(training.ends - training.starts >= 2), *tasks


def packed(histories: Histories, length: int) -> Batch:
    """Return the last ``length`` items of each history, in rows of that length."""
    sizes, firsts, end = (histories.ends - histories.starts).clamp(max=length), [], 0
    for size in sizes.tolist():
        firsts.append(end if end % length + size <= length else end + -end % length)
        end = firsts[-1] + size
    users, lasts = torch.repeat_interleave(sizes), torch.tensor(firsts) + sizes - 1
    ages = sizes.cumsum(0)[users] - 1 - torch.arange(len(users))
    sources, places = histories.ends[users] - 1 - ages, lasts[users] - ages

    def in_rows(values: Tensor, blank: int) -> Tensor:
        return torch.full((end + -end % length,), blank).index_copy_(0, places, values).view(-1, length)

    items, following = (in_rows(histories.items[sources + step], PAD) for step in (0, 1))
    return Batch(items, following, in_rows(length - 1 - ages, 0), in_rows(users, -1), lasts)


def last_states(model: SASRec, histories: Histories) -> Tensor:
    batch = packed(histories, model.positions.num_embeddings)
    return model(batch).flatten(0, 1)[batch.lasts]


@torch.no_grad()
def evaluate(model: SASRec, task: Task) -> tuple[float, float]:
    """Return HR@10 and NDCG@10. An item that training never saw comes last, and the true one loses ties."""
    model.eval()
    ranks = []
    for users in torch.arange(len(task.candidates)).split(512):
        states = last_states(model, task.histories.of(users))
        scores = (model.items(task.candidates[users]) * states[:, None]).sum(2)
        scores.masked_fill_(~model.items.contains(task.candidates[users]), -torch.inf)
        ranks.append(NEGATIVES - (scores[:, 1:] < scores[:, :1]).sum(1))
    rank = torch.cat(ranks)
    return (rank < CUTOFF).float().mean().item(), ((rank < CUTOFF) / torch.log2(rank + 2)).mean().item()


def build(options: argparse.Namespace, items: Tensor) -> tuple[SASRec, list[torch.optim.Optimizer]]:
    """Return the model, and the optimizers of its table and of the rest."""
    if options.table == "fp32":
        table = StockTable(items, options.width)
        own = torch.optim.Adam(table.parameters(), options.lr, betas=(0.9, 0.98), fused=True)
    else:
        table = lowprec.ZCHEmbedding(
            options.capacity or len(items.unique()),
            options.width,
            dtype=DTYPES[options.table],
            padding_idx=PAD,
            eviction=lowprec.zch.Adaptive() if options.capacity else None,
            state_dtype=torch.bfloat16,
        )
        betas = options.momentum, 0.98
        own = lowprec.optim.RowwiseAdam(table.parameters(), options.table_lr, betas, sparse_step=True)
    model = SASRec(table, options.width, options.length, options.blocks, options.dropout)
    rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("items.")]
    return model, [own, torch.optim.Adam(rest, options.lr, betas=(0.9, 0.98), fused=True)]


def batches(training: Histories, options: argparse.Namespace) -> Iterator[Batch]:
    for users in torch.randperm(len(training.starts)).split(options.batch_size):
        yield packed(training.of(users).without_last(1), options.length)


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(options.seed)
    training, validation, test = split(read(options.path))
    seen = [training.items[start:end] for start, end in zip(training.starts, training.ends, strict=True)]
    model, optimizers = build(options, torch.cat(seen))
    best, best_epoch, best_model, seconds = -1.0, 0, model, 0.0
    for epoch in range(1, options.epochs + 1):
        began = time.process_time()
        model.train()
        for batch in batches(training, options):
            model.loss(batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        seconds += time.process_time() - began
        if epoch % options.validate_every == 0 or epoch == options.epochs:
            hits, gain = evaluate(model, validation)
            print(
                f"epoch {epoch}  validation HR@10 {hits:.4f}  NDCG@10 {gain:.4f}  {seconds:.0f} s", flush=True
            )
            if gain > best:
                best, best_epoch, best_model = gain, epoch, copy.deepcopy(model)

    hits, gain = evaluate(best_model, test)
    state = [value for own in optimizers[0].state.values() for value in own.values()]
    state_bytes = sum(value.nbytes for value in state if isinstance(value, Tensor) and value.dim())
    print(f"test HR@10 {hits:.4f}  NDCG@10 {gain:.4f}  at epoch {best_epoch}")
    print(f"table {model.items.stats()['bytes']:,} bytes  state {state_bytes:,} bytes")
    print(f"training took {seconds:.0f} s of CPU time")
    with torch.no_grad():
        _, ids = best_model.items.topk(last_states(best_model, test.histories.of(torch.tensor([0]))), 2)
    print(f"the best items for the first user are {ids[0].tolist()}")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("path")
    add("--table", choices=[*DTYPES, "fp32"], default="int8")
    add("--capacity", type=int, help="hold only this many items, and evict; by default there is room for all")
    add("--momentum", type=float, default=0.0, help="of RowwiseAdam")
    add("--table-lr", type=float, default=3e-3, help="of RowwiseAdam, which steps a row only when it is used")
    add("--lr", type=float, default=1e-3)
    add("--epochs", type=int, default=200)
    add("--validate-every", type=int, default=10)
    add("--batch-size", type=int, default=128)
    add("--width", type=int, default=50)
    add("--length", type=int, default=50)
    add("--blocks", type=int, default=2)
    add("--dropout", type=float, default=0.5)
    add("--seed", type=int, default=0)
    return parser


if __name__ == "__main__":
    main(parser().parse_args())
