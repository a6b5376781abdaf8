"""Work that pauses at each CPU kernel, so that many tables can share their kernel calls.

A task is a generator. It yields a ``Job``, and goes on once that has run. The same code thus
serves one table, through ``finish``, and a hundred, through ``finish_all``.

Other tasks run at each pause, and the number of pauses depends on the data. So a task must not:

- change the thread's state, such as grad mode, across a pause;
- take a lock, which its driver's caller does for all the tasks, in a fixed order;
- do what must happen in a fixed order among tasks, such as saving tensors for autograd.

An interrupt closes a task at its pause, whether or not the job has run.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lowprec.kernels import host

_T = TypeVar("_T")


class Job(NamedTuple):
    """A kernel and its packed arguments, ready to run once."""

    function: Callable[[Any], None]
    address: int  # of the function
    block: Any
    most_threads: int
    work: int  # in elements
    arguments: Any  # the block has only their addresses, so this keeps them alive


Task: TypeAlias = Generator[Job | None, None, _T]  # None is a job with nothing to do


def finish(task: Task[_T]) -> _T:
    """Run a task to its end, and return its result."""
    try:
        while True:
            if job := next(task):
                host.launch.run([job])
    except StopIteration as stop:
        return stop.value
    finally:
        task.close()


def finish_all(tasks: Sequence[Task[_T]]) -> list[_T]:
    """Run tasks in step, with one kernel call for the next job of each. They must write no common memory.

    If one raises, the others are finished first, so that no table is left in the middle of a change.
    """
    results: list[Any] = [None] * len(tasks)
    live, errors = list(enumerate(tasks)), []
    try:
        while live:
            turn, live, jobs = live, [], []
            for number, task in turn:
                try:
                    if job := next(task):
                        jobs.append(job)
                    live.append((number, task))
                except StopIteration as stop:
                    results[number] = stop.value
                except BaseException as error:
                    errors.append(error)
            if jobs:
                host.launch.run(jobs)
        if errors:
            raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
        return results
    finally:
        errors.clear()  # their tracebacks lead back here, and a cycle would keep graphs alive
        for task in tasks:
            task.close()  # now, while the caller holds its locks
