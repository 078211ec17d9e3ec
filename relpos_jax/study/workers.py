"""Works on several runs at once, each on a device of its own."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import jax

from relpos_jax.distributed import Cancelled, Interrupted, Stop, Terminated

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(
    first: Callable[[Item], object],
    then: Callable[[Item], Result] | None,
    groups: Sequence[Sequence[Item]],
    devices: Sequence[jax.Device],
    stop: Stop,
) -> list[Result]:
    """Calls `first` on every item and, once none is waiting for that, any `then`. Returns what that gives.

    Each entry of `devices` has a thread, since XLA compiles and runs without Python's lock. A program is compiled for
    each device that runs it. So a group, whose items need the same programs, stays on one device for both calls, while
    the others have work. The calls must watch `stop`. A failure asks it of all, and then no more are started.
    """
    items, results, numbers = list(itertools.chain(*groups)), {}, itertools.count()
    for_first = [collections.deque(itertools.islice(numbers, len(group))) for group in groups]
    for_then, unclaimed = copy.deepcopy(for_first), iter(range(len(groups)))

    def take(waiting: list[collections.deque[int]], own_groups: Iterable[int]) -> Iterator[int]:
        """Gives one thread the items of its own groups, and then those that the other threads have yet to start."""
        for group in itertools.chain((waiting[each] for each in own_groups), waiting):
            with contextlib.suppress(IndexError):
                while True:
                    number = group.popleft()
                    stop.check()
                    yield number

    def work() -> None:
        claims, claimed = itertools.tee(unclaimed)  # The second repeats what this thread took through the first.
        for number in take(for_first, claims):
            first(items[number])
        if then:
            for number in take(for_then, claimed):
                results[number] = then(items[number])

    if len(devices) == 1:
        work()
    else:
        _on_every_device(work, devices, stop)
    return [results[number] for number in sorted(results)]


def _on_every_device(work: Callable[[], None], devices: Sequence[jax.Device], stop: Stop) -> None:
    def work_on(device: jax.Device) -> None:
        try:
            with jax.default_device(device):
                work()
        except BaseException:
            stop.cancel()
            raise

    with ThreadPoolExecutor(len(devices)) as pool:
        futures = [pool.submit(work_on, device) for device in devices]
        # Python handles signals in this thread alone, and one that lands on another would not end an untimed wait.
        while wait(futures, timeout=0.05).not_done:
            pass

    errors = [error for future in futures if (error := future.exception())]
    if errors:  # A failure comes before the cancellations that it caused.
        raise min(errors, key=lambda error: isinstance(error, Cancelled | Interrupted | Terminated))
