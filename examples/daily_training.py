"""Two days of training, and a server that follows them: ``python examples/daily_training.py``.

The clicks are synthetic. Each day starts from nothing but the files of the day before, as a new job would.
"""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lowprec


class Clicks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = lowprec.ZCHEmbedding(50_000, 16, eviction=lowprec.zch.LRU(), init_range=(-0.1, 0.1))
        self.items = lowprec.ZCHEmbedding(5_000, 16, dtype=torch.int8, init_range=(-0.1, 0.1))
        self.head = nn.Linear(32, 1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.head(torch.cat([self.users(users), self.items(items)], dim=1)).view(-1)


def train(day: int, folder: Path) -> Clicks:
    """Go on from yesterday's checkpoint, and write a delta after every ten steps."""
    model = Clicks()
    optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), lr=0.05, sparse_step=True)
    log = lowprec.DeltaLog(model)
    if day > 1:
        lowprec.load(folder / f"day-{day - 1}", model, optimizer, log=log)
    for step in range(1, 31):
        users, items = torch.randint(20_000, (256,)) + 2**40, torch.randint(2_000, (256,))
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(users, items), (items % 3 == 0).float()).backward()
        optimizer.step()
        if step % 10 == 0:
            delta = log.next(folder / f"delta-{day}-{step}.safetensors")
            print(
                f"day {day}, step {step}: sent {len(delta['users.ids']):,} of {model.users.num_ids:,} users"
            )
    lowprec.save(folder / f"day-{day}", model, optimizer, log=log)
    return model


def follow(server: Clicks, day: int, folder: Path) -> None:
    for path in sorted(folder.glob(f"delta-{day}-*")):
        lowprec.apply_delta(server, path)


def main(folder: Path) -> None:
    server, late_server = Clicks().eval(), Clicks().eval()
    train(1, folder)
    follow(server, 1, folder)
    lowprec.load(folder / "day-1", late_server)  # it starts overnight, and needs none of the first deltas

    model = train(2, folder).eval()
    request = torch.arange(1000) + 2**40, torch.arange(1000)
    for each in (server, late_server):
        follow(each, 2, folder)
        assert torch.equal(each(*request), model(*request))
    print("Both servers answer as the trainer does.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
