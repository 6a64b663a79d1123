"""Decode the next scenes, and write earlier results, while a model processes the current one."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


def read_ahead[Source, Result](
    read_scene: Callable[[Source], Result], sources: Iterable[Source], worker_count: int = 1
) -> Iterator[Future[Result]]:
    """Apply `read_scene` to each source in worker threads, at most `worker_count` sources ahead.

    Args:
        read_scene: Its exceptions are stored in the futures, so one does not end the iteration.
        sources: Any iterable. It is advanced in the caller's thread.
        worker_count: The number of threads.

    Yields:
        A future for each source, in order.
    """
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for source in sources:
            pending.append(pool.submit(read_scene, source))
            if len(pending) > worker_count:
                yield pending.popleft()
        while pending:
            yield pending.popleft()


@contextmanager
def write_behind[**Parameters](
    write_result: Callable[Parameters, object], worker_count: int = 1
) -> Iterator[Callable[Parameters, None]]:
    """Yield a function that runs `write_result` in a worker thread.

    Args:
        write_result: Its exceptions are raised by a later call, or at the end of the block.
        worker_count: The number of threads. A call blocks while all are occupied.
    """
    pending: deque[Future[object]] = deque()

    def submit_write(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        if len(pending) == worker_count:
            pending.popleft().result()
        pending.append(pool.submit(write_result, *args, **kwargs))

    with ThreadPoolExecutor(worker_count) as pool:
        yield submit_write
    for future in pending:
        future.result()


def select_worker_count(device_type: str) -> int:
    """Return how many scenes to decode or write at once for a model on this type of device."""
    # A model on the CPU needs the cores itself, and each scene already uses several threads.
    return 1 if device_type == "cpu" else min(4, max(1, (os.cpu_count() or 1) // 2))
