"""A module's cache as the clauses get it, and why it differs from the full pass."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...core.case import Case
from ...core.causes import Finding
from ...core.clause import NotRun
from ...core.compare import difference
from ...tracing.ops import REFUSALS, defined_at
from .cache import Protocol, spans
from .cache_blame import Step, blame
from .cache_causes import CERTAIN
from .cache_runs import Fed
from .cache_search import at_a_batch_that_works, find_cache
from .listening import Attended, Listener
from .passes import Passes, prefix, same
from .script import CutOff


@dataclass(frozen=True)
class Cache:
    passes: Passes
    protocol: Protocol
    chunks: tuple[int, ...]  # of the run by which that was chosen
    doubt: str  # why a difference may be the fault of the call, not of the cache

    def sample(self) -> Tensor:
        """Its outputs on three fixed tokens."""
        case = self.passes.case(3)
        self.passes.borrowed.reset()
        self.protocol.begin(case)
        return torch.cat([output for output, _ in self.protocol.steps(case, (1, 1, 1))], 1)


def cache_of(passes: Passes) -> Cache:
    """On a batch if it can be, and else on one row."""
    with contextlib.suppress(CutOff, *REFUSALS):
        if not (found := find_cache(passes)).doubt:
            return Cache(passes, found.protocol, found.chunks, "")
    working = at_a_batch_that_works(passes)
    if working.batch < passes.batch:
        passes.notes.left_out.append("the cache on a batch (it could be called on one row only)")
    found = find_cache(working)
    return Cache(working, found.protocol, found.chunks, found.doubt)


def why_it_differs(cache: Cache, case: Case, chunks: Sequence[int], run: Fed) -> Finding:
    """It raises NotRun where the difference need not be the cache's fault."""
    passes = cache.passes
    if cache.doubt:
        raise NotRun(f"it differs from the full pass, but {cache.doubt}")
    if not all(each.isfinite().all() for each in run.expected):
        raise NotRun("its full pass is not finite")
    unpadded = case.with_masks(None, case.pairs)
    if not all(passes.extends(unpadded, stop) for _, stop in spans(chunks)[: min(run.right + 1, len(chunks) - 1)]):
        raise NotRun("in the full pass, a position's output depends on the length or on later positions")
    fault = _fault(passes, cache.protocol, case, chunks[: run.right + 1], run)
    if run.right == 0 and fault.cause not in CERTAIN:
        raise NotRun("its first cached call differs from the full pass, so it may be meant to be called otherwise")
    return fault


def _fault(passes: Passes, protocol: Protocol, case: Case, chunks: Sequence[int], run: Fed) -> Finding:
    output, expected = run.outputs[run.right], run.expected[run.right]
    row = [*map(same, output, expected), False].index(False) % len(output)
    alone = case.rows([row])
    passes.borrowed.reset()
    protocol.begin(alone)
    with Listener(passes.borrowed.paths) as listener:
        cached = [listener.take() for _ in protocol.steps(alone, chunks)]
    if any(heard and len(heard[-1].queries) < size for heard, size in zip(cached, chunks, strict=True)):
        raise NotRun("it takes one token at a time")
    start, stop = spans(chunks)[-1]
    where = f"position {start}" if stop == start + 1 else f"positions {start} to {stop - 1}"
    evidence = f"Observed: fed in chunks of {list(chunks)} through {protocol}, the output at {where}"
    evidence += f" is off by {difference(output, expected):.2g} of the full pass's largest entry."
    fault = blame(step_of(passes, prefix(alone, stop), cached[-1]), evidence)
    return replace(fault, places=fault.places or [defined_at(protocol.convention.function)])


def step_of(passes: Passes, case: Case, cached: list[Attended]) -> Step:
    def heard(case: Case) -> list[Attended]:
        with Listener(passes.borrowed.paths) as listener:
            passes.full(case)
        return list(listener.heard)

    def everywhere(length: int) -> Case:
        return passes.causal(case.unmasked().with_inputs(x=case.x[:, [-1] * length]))

    length = case.sizes.length
    longer = everywhere(2 * length + 2)
    placed = heard(longer if passes.runs(longer) else everywhere(length))
    return Step(cached, heard(case), placed, any(mask.any() for mask in case.padding.values()))
