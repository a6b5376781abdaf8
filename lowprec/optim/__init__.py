"""Optimizers that update each weight in one pass, in fp32, and round it once.

Each is a ``torch.optim.Optimizer``, and takes a whole model. They have torch's arguments and two more,
which a parameter group may also set:

- ``state_dtype``: ``torch.float32``, or ``torch.bfloat16`` for stochastically rounded state of half the
  size. By default it is the ``state_dtype`` of an ``SRTensor``, and fp32 for other parameters.
- ``sparse_step``: never build the gradient of a converted or ZCH table, and update only the rows that
  were looked up.

``foreach`` and ``fused`` change nothing. ``differentiable=True`` is refused. ``capturable=True`` counts
steps on the device, so that a step can be captured in a CUDA graph; SGD and Adagrad take it too.
"""

from lowprec.optim import stock as stock  # it offers its step to torch's optimizers
from lowprec.optim.adagrad import Adagrad, RowwiseAdagrad
from lowprec.optim.adam import Adam, AdamW, RowwiseAdam
from lowprec.optim.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad", "RowwiseAdam"]
