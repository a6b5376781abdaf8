"""Train ZCH tables with Lightning on two processes: ``python examples/lightning_ddp.py``.

The clicks are synthetic. Users and items have raw 64-bit ids, and each process sees half of the events.
"""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lowprec


class Clicks(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.users = lowprec.ZCHEmbedding(1000, 16, eviction=lowprec.zch.Adaptive())
        self.items = lowprec.ZCHEmbedding(1000, 16, eviction=lowprec.zch.Adaptive())
        self.head = nn.Linear(32, 1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.head(torch.cat([self.users(users), self.items(items)], dim=1)).view(-1)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        users, items, clicked = batch
        loss = F.binary_cross_entropy_with_logits(self(users, items), clicked)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return lowprec.optim.RowwiseAdagrad(self.parameters(), lr=0.05, sparse_step=True)


def synthetic_clicks(count: int = 10_000) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    ids, keenness = torch.randint(2**62, (500,), generator=generator), torch.linspace(-3, 3, 500)
    users, items = torch.randint(500, (2, count), generator=generator)
    clicked = torch.bernoulli((keenness[users] + keenness[items]).sigmoid(), generator=generator)
    return TensorDataset(ids[users], ids[items], clicked)


if __name__ == "__main__":
    model = Clicks()
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(synthetic_clicks(), batch_size=250, shuffle=True))
    if trainer.is_global_zero:  # its tables have the ids of both processes
        print(f"log loss {trainer.callback_metrics['loss']:.3f}, with {model.users.num_ids} users")
