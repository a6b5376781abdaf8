import torch
from torch import nn
from torchao.quantization import quantize_

import lowprec
from lowprec import ZCHEmbedding, zch

WIDTH = 16


class Model(nn.Module):
    """ZCH tables with these names, a converted table, a dense layer and a buffer that training changes."""

    def __init__(self, names=("a", "b"), dtype=torch.bfloat16, capacity=40, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        options = {"dtype": dtype, "eviction": zch.LRU(), "init_range": (-1, 1)}
        self.tables = nn.ModuleDict({name: ZCHEmbedding(capacity, WIDTH, **options) for name in names})
        self.converted, self.norm = nn.Embedding(50, WIDTH), nn.BatchNorm1d(WIDTH)
        self.top = nn.Linear(WIDTH, 1)
        if dtype != torch.float32:
            quantize_(self, lowprec.stochastic_rounding_config(dtype=dtype))

    def forward(self, ids):
        return self.top(
            self.norm(sum(table(ids) for table in self.tables.values()) + self.converted(ids % 50))
        )


def trainable(*args, **kwargs):
    model = Model(*args, **kwargs)
    return model, lowprec.optim.RowwiseAdagrad(model.parameters(), lr=0.1, sparse_step=True)


def train(model, optimizer, *firsts):
    """One step on each run of eight ids."""
    for first in firsts:
        ids = torch.arange(first, first + 8)
        optimizer.zero_grad()
        (model.train()(ids).view(-1) - ids % 3).square().sum().backward()
        optimizer.step()


@torch.no_grad()
def answers(model):
    return model.eval()(torch.arange(200)).view(-1).tolist()
