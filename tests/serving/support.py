"""Small trained tables and bags, which the tests share."""

import torch
from torch import nn

import lowprec
from lowprec.kernels.reference import scaled

EDGES = [-(2**63), -1, 0, 1, 2**63 - 1]
KNOWN = torch.tensor([*EDGES, *range(-(2**50), 2**50, 2**46 + 1)])
STRANGERS = torch.tensor([-(2**63) + 1, -2, 2, 2**63 - 2, *range(5, 2**62, 2**58)])


def filled(table, ids=KNOWN):
    """Give a ZCH table vectors that are far apart, and put it in eval mode."""
    if len(ids):
        table.import_rows(ids, torch.randn(len(ids), table.embedding_dim))
    return table.eval()


def converted(module, dtype=torch.bfloat16):
    """Do what ``quantize_`` does, without importing torchao."""
    module.weight = nn.Parameter(lowprec.SRTensor(module.weight.detach().to(dtype)))
    return module.eval()


def bags(lengths, ids=None):
    """Return ids, offsets that end with their number, and weights. By default a third of the ids miss."""
    ids = torch.cat([KNOWN, STRANGERS]) if ids is None else ids
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return ids[torch.randint(len(ids), (sum(lengths),))], offsets, torch.randn(sum(lengths))


def narrowed(vectors, dtype):
    """Return what ``vectors`` read as once they are stored in ``dtype``."""
    if dtype in scaled.DTYPES:
        return scaled.decode(scaled.encode(vectors, dtype), dtype, vectors.shape[1])
    return vectors.to(dtype).float()


def nbytes(module):
    return sum(tensor.nbytes for tensor in (*module.buffers(), *module.parameters()))
