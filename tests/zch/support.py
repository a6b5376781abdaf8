import torch

from lowprec.kernels.devices import backend_of

WIDTH = 5


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


def held(table):
    return set(table.export_rows()[0].tolist())


def hear_from(table):
    """On a device, a full table warns when it is next asked for a count."""
    if backend_of(table.weight.device) != "cpu":
        table.stats()


def vectors(table):
    ids, values = table.export_rows()
    return dict(zip(ids.tolist(), values.tolist(), strict=True))


def snapshot(table):
    return {name: value.clone() for name, value in table.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def train(table, optimizer, ids):
    """One step, in which an id's gradient depends on the id and its vector alone."""
    optimizer.zero_grad()
    (table(ids) - (ids % 7 + 1)[:, None]).square().sum().backward()
    optimizer.step()
