"""The three problems that lowprec solves, each in a few lines: ``python tutorials/quickstart.py``."""

import torch
from torchao.quantization import quantize_

import lowprec

torch.manual_seed(0)
ids = torch.arange(100)


# 1. Lost updates. Just above 1, bf16 values are 1/128 apart, so a step of 0.001 rounds to nothing.
def mean_after_training(table: torch.nn.Embedding) -> float:
    optimizer = torch.optim.SGD(table.parameters(), lr=0.001)
    for _ in range(500):
        optimizer.zero_grad()
        (-table(ids).sum()).backward()
        optimizer.step()
    return table.weight.float().mean().item()


def ones() -> torch.nn.Embedding:
    return torch.nn.Embedding.from_pretrained(torch.ones(100, 64), freeze=False)


converted = ones()
quantize_(converted, lowprec.stochastic_rounding_config())
exact, nearest, stochastic = map(mean_after_training, (ones(), ones().bfloat16(), converted))
print(f"mean weight: fp32 {exact:.3f}, bf16 {nearest:.3f}, bf16 with stochastic rounding {stochastic:.3f}")
assert nearest == 1 and abs(stochastic - exact) < 0.005

# 2. Zero init. For 2**50 ids the usual bound is 3e-8, which fp16 cannot tell from zero.
usual = torch.empty(10_000, 64).uniform_(-(2**-25), 2**-25).half()
ours = lowprec.init.uniform_(torch.empty_like(usual), num_embeddings=2**50)
usual_zeros, our_zeros = ((table == 0).float().mean().item() for table in (usual, ours))
print(f"zero weights in fp16: {usual_zeros:.0%} with the usual range, {our_zeros:.4%} with the policy")
assert usual_zeros == 1 and our_zeros < 1e-4

# 3. Collisions. Hashing 1,000 ids into 1,000 rows leaves over a third of the rows unused.
opaque = torch.randint(2**50, (1000,))
table = lowprec.ZCHEmbedding(1000, 64)
hashed_rows, own_rows = len((opaque % 1000).unique()), len(table(opaque).unique(dim=0))
print(f"distinct rows for 1,000 ids: {hashed_rows} by hashing, {own_rows} with ZCH")
assert hashed_rows < 700 and own_rows == 1000
assert not table.eval()(torch.tensor([-1])).any()  # an unknown id reads zeros, not a stranger's row
