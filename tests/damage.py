"""Ways in which saved bytes go bad, and in which a write fails or is interrupted."""

import contextlib
import itertools
import resource
import signal
import sys


def damaged(raw, other, draw):
    """Return ``raw`` after one random accident. ``other`` is the same file from another save."""
    # Headers and trailers are a small part of a file, and the part that checksums tend to miss.
    near = draw.randrange(min(len(raw), 150))
    at = draw.choice([near, len(raw) - 1 - near, draw.randrange(len(raw))])
    before, after, noise = raw[:at], raw[at + 1 :], draw.randbytes(draw.randint(1, 40))
    result = draw.choice(
        [
            before + bytes([raw[at] ^ 1 << draw.randrange(8)]) + after,
            before + noise + raw[at + len(noise) :],
            before + bytes(len(raw) - at),
            before + noise[:1] + raw[at:],
            before + other[at:],
            before + after,
            before,
            raw + noise,
        ]
    )
    return damaged(raw, other, draw) if result in (raw, other) else result


@contextlib.contextmanager
def room_for(size):
    """Make a write fail, as on a full disk, once its file has ``size`` bytes."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextlib.contextmanager
def handler_at_line(number, name, handler):
    """Call ``handler``, as a signal would, at this line of those run in files called ``name``."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            handler()
        return trace if frame.f_code.co_filename.endswith(name) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
