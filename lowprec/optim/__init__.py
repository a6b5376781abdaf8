"""Optimizers that update each weight in one pass, in fp32, and round it once.

They take torch's arguments, and two more:

``state_dtype``
    ``torch.float32``, or ``torch.bfloat16`` for stochastically rounded state of half the size.
    By default it is the ``state_dtype`` of an ``SRTensor``, and fp32 for other parameters.
``sparse_step``
    Never build the gradient of a converted or ZCH table; update only the rows that were looked up.

torch's ``foreach`` and ``fused`` are accepted and change nothing.
"""

from lowprec.optim.adagrad import Adagrad, RowwiseAdagrad
from lowprec.optim.adam import Adam, AdamW
from lowprec.optim.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad"]
