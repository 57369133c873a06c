"""`watch`: observe some steps of a training run, and hold them to the laws of training."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from torch import distributed, nn

from ..judging.verdict import waive
from ..reports.report import Report
from ..reports.waivers import waived_everywhere
from ..targets.errors import describe
from .observer import Observer
from .record import Run, State
from .replay import replay_of
from .samples import alive, is_plain
from .verdict import judge_run

STEPS = 12


class Watch:
    """A run that is being watched. Its `report` is there once the `with` block has ended."""

    def __init__(self, steps: int, allow: Iterable[str], when_done: Callable[[], None] = lambda: None) -> None:
        if type(steps) is not int or steps < 1:
            raise ValueError(f"steps is {steps!r}, expected a whole number of at least 1")
        self.observer, self.allow = Observer(steps, when_done), [allow] if isinstance(allow, str) else [*allow]
        self._report: Report | None = None

    @property
    def record(self) -> Run:
        return self.observer.run

    @property
    def report(self) -> Report:
        if self._report is None:
            raise RuntimeError("the report is made when the `with` block ends")
        return self._report

    def conclude(self, name: str, trouble: str = "") -> None:
        run, calls, failure = self.record, self.observer.first_calls, self.observer.failure
        if len(calls) == 1 and all(map(is_plain, calls[0].module.parameters())):
            run.own_call = calls[0].module, calls[0].args, calls[0].kwargs
            run.replay = replay_of(calls[0], run.losses[0].classes) if run.losses else None
        ours = failure and f"transformer-spec could not follow it: {describe(failure)}"
        self._report = judge_run(name, run, trouble or ours or "")
        waive(self._report, [*self.allow, *waived_everywhere(self._report.findings)])


@contextlib.contextmanager
def watch(steps: int = STEPS, *, allow: Iterable[str] = ()) -> Iterator[Watch]:
    """Observe the first `steps` optimizer steps in the block, which goes on as it would have.

    Under `torchrun`, every rank must enter and leave the block.
    """
    watched = Watch(steps, allow)
    try:
        with watched.observer.installed():
            yield watched
    except BaseException as error:
        watched.conclude("The run", f"It ended with {type(error).__name__}")
        raise
    watched.record.ranks = _states_of_all_ranks(watched.record)
    watched.conclude("The run")


def _states_of_all_ranks(run: Run) -> list[list[State]]:
    """Only copies of one model must agree. Shards and stages differ on purpose."""
    if not (distributed.is_available() and distributed.is_initialized() and alive(nn.parallel.DistributedDataParallel)):
        return []
    ranks: list[list[State]] = [[] for _ in range(distributed.get_world_size())]
    distributed.all_gather_object(ranks, [step.state for step in run.steps])
    return ranks
