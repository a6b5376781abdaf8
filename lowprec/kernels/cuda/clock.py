"""The numbers of a step, in a record. With a ``Clock``, the device works out those that change."""

from typing import Any

import triton
import triton.language as tl

from lowprec.kernels.cuda.floats import power
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.records import WORDS, double, fields, pointer, single
from lowprec.kernels.device_steps import DeviceStep
from lowprec.kernels.devices import check_not_captured
from lowprec.kernels.streams import SEED, STEP, TABLE, Purpose, derive

_KEY, _STEP, _LR, _SIGN, _L2, _SHRINK, _EPS, _KEEP, _GAIN, _SQUARE_GAIN, _ROOT_SCALE = fields(11)
_STEPS, _RATE, _LR_DECAY, _BETA1, _BETA2, _DECAY, _IS_SPARSE, AFTER_NUMBERS = fields(8, 13)

NO_NUMBERS = (0,) * 18


def numbers_of(step: DeviceStep) -> tuple[Any, ...]:
    """Return the first fields of a step's record."""
    stream, clock, device = step.stream, step.clock, step.table.device
    key = derive(stream[SEED], stream[TABLE], Purpose.ROUNDING)
    if clock is not None:
        is_number = isinstance(clock.lr, float)
        lr, rate = (clock.lr, None) if is_number else (0.0, clock.lr)
        return key, stream[STEP], lr, *map(float, step.scalars[1:]), clock.steps, rate, *clock[2:]
    if step.states or (step.table.element_size() <= 2 and not step.nearest):
        check_not_captured(
            device,
            "an optimizer's step without capturable=True",
            "reuse one step's bias correction and noise",
        )
    return key, stream[STEP], *map(float, step.scalars), *NO_NUMBERS[:7]


@triton.jit
def numbers_in(record: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the noise's key and step, ``lr``, ``sign``, ``l2`` and ``shrink``, and the rest as a tuple."""
    rest = (
        single(record + _EPS),
        single(record + _KEEP),
        single(record + _GAIN),
        single(record + _SQUARE_GAIN),
        single(record + _ROOT_SCALE),
    )
    lr, sign, l2 = single(record + _LR), single(record + _SIGN), single(record + _L2)
    return tl.load(record + _KEY), tl.load(record + _STEP), lr, sign, l2, single(record + _SHRINK), rest


@kernel
def tick_all(records: tl.tensor) -> None:
    """Tick the clock of each record, with a program for each."""
    tick(records + tl.program_id(0).to(tl.int64) * WORDS)


@triton.jit
def tick(record: tl.tensor) -> None:
    """Count a step if the record has a clock, and put the numbers of ``Clock.applied`` in the record."""
    if tl.load(record + _STEPS) != 0:
        steps = pointer(record + _STEPS, tl.int64)
        step, noise_step, lr = tl.load(steps) + 1, tl.load(record + _STEP), double(record + _LR)
        if tl.load(record + _RATE) != 0:
            lr = tl.load(pointer(record + _RATE, tl.float32)).to(tl.float64)
        rate = lr / (1 + (step - 1).to(tl.float64) * double(record + _LR_DECAY))
        rate = rate / (1 - power(double(record + _BETA1), step))
        root = tl.sqrt(1 - power(double(record + _BETA2), step))
        scale = tl.where(tl.load(record + _IS_SPARSE) != 0, root, 1)
        tl.debug_barrier()  # every thread has read what is about to change
        tl.store(steps, step)
        tl.store(record + _STEP, noise_step + step)
        tl.store(record + _LR, (rate * scale).to(tl.int64, bitcast=True))
        tl.store(record + _SHRINK, (1 - lr * double(record + _DECAY)).to(tl.int64, bitcast=True))
        tl.store(record + _ROOT_SCALE, (scale / root).to(tl.int64, bitcast=True))
