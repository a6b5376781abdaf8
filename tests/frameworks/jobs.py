"""One small job for each framework, which saves half way and is resumed by a new model.

``torchrun -m tests.frameworks.jobs FOLDER KIND...`` runs them all on several processes.
"""

import sys
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader
from transformers import PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments

import lowprec
from lowprec.kernels.streams import STEP
from tests.tensor.drift import START, assert_follows, assert_stored, converted, table, ulp

BF16, ROWS, HALF = torch.bfloat16, 256, 8
RATE = ulp(BF16) / 8

# Every batch has every id, so each step lowers every weight by the rate.
TABLES = {
    "converted": lambda: converted(table(ROWS)),
    "zch": lambda: lowprec.ZCHEmbedding(ROWS, 32, init_range=(START, START)),
}
DATA = [{"ids": torch.arange(ROWS)}] * 64


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


class Lit(pl.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.table = TABLES[kind]()

    def training_step(self, batch, _):
        return self.table(batch["ids"]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)


class ByHand(Lit):
    """Lightning runs this backward pass inside DDP's forward pass."""

    def __init__(self, kind):
        super().__init__(kind)
        self.automatic_optimization = False

    def training_step(self, batch, _):
        self.optimizers().zero_grad()
        own = batch["ids"].view(-1)[self.global_rank :: world()]
        self.manual_backward(self.table(own).sum() * world())
        self.optimizers().step()


def lightning_trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return pl.Trainer(accelerator="cpu", devices=world(), **dict.fromkeys(quiet, False), **options)


def with_lightning(kind, folder, resumes, module=Lit):
    model, path = module(kind), folder / "half.ckpt"
    trainer = lightning_trainer(max_epochs=1 + resumes, limit_train_batches=HALF)
    trainer.fit(model, DataLoader(DATA), ckpt_path=path if resumes else None)
    if not resumes:
        trainer.save_checkpoint(path)
    return model


class Pretrained(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = TABLES[config.kind]()
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, ids):
        return {"loss": self.table(ids).sum()}


def with_accelerate(kind, folder, resumes):
    accelerator, model = Accelerator(cpu=True), Pretrained(PretrainedConfig(kind=kind))
    wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=RATE))
    if resumes:
        accelerator.load_state(folder)
    for batch in DATA[:HALF]:
        optimizer.zero_grad()
        accelerator.backward(wrapped(**batch)["loss"])
        optimizer.step()
    if not resumes:
        accelerator.save_state(folder)
    return model


def with_trainer(kind, folder, resumes):
    model = Pretrained(PretrainedConfig(kind=kind))
    arguments = TrainingArguments(
        folder,
        **{"max_steps": HALF * (1 + resumes), "save_steps": HALF, "per_device_train_batch_size": 1},
        **{"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 1e9},
        **{"use_cpu": True, "report_to": [], "disable_tqdm": True},
    )
    Trainer(model, arguments, train_dataset=DATA).train(resume_from_checkpoint=resumes)
    return model


JOBS = {
    "lightning": with_lightning,
    "lightning-by-hand": partial(with_lightning, module=ByHand),
    "accelerate": with_accelerate,
    "trainer": with_trainer,
}


def check(job, kind, folder):
    """Run a job and its resume. Small steps must add up, on noise that is new and the same on every rank."""
    steps = []
    for resumes in (False, True):
        model = JOBS[job](kind, folder, resumes)
        steps.append(lowprec.get_rng_state(model)["table.weight"][STEP])
        AcceleratorState._reset_state(reset_partial_state=True)
        if dist.is_initialized():
            dist.barrier()
    assert steps[1] >= steps[0] + HALF
    assert_stored(model.table.weight)
    vectors = model.table.eval()(torch.arange(ROWS)).detach()
    assert_follows(vectors, START - 2 * HALF * RATE, BF16, 2 * HALF)
    if dist.is_initialized():
        first = vectors.clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, vectors)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    for job in JOBS:
        for kind in sys.argv[2:]:
            check(job, kind, Path(sys.argv[1], f"{job}-{kind}"))
    dist.destroy_process_group()
