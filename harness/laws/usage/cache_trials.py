"""However a sequence is cut into calls, a cache must give the result of one full pass."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...core.case import Case
from ...core.causes import Finding
from ...core.clause import NotRun
from ...core.compare import difference
from ...core.usage import Rule, Trial
from ...tracing.ops import REFUSALS, defined_at, describe, place_of
from . import names
from .cache import Protocol, empty_cache, resets, set_up_cache, spans
from .cache_blame import Step, blame
from .cache_causes import CERTAIN, STALE, STEP_FAILS
from .cache_runs import Fed, expected_of, fed
from .cache_search import PROBE, Found
from .cache_singly import entries_are_kept
from .listening import Attended, Listener
from .passes import NotOffered, Passes, prefix, same

SINGLY = (1, 1, 1)
UNEVEN = (3, 2, 3)
LONG = 40
ACROSS_CHUNKS = (126, 1, 1, 1, 1)  # a recurrent layer's chunks of 2 to 128 all end at 128
WIDEST_WINDOW = 512
WINDOW = names.pattern(r"window|chunk_size$|^local")


def cached_outputs(passes: Passes, protocol: Protocol) -> Tensor:
    case = passes.case(len(SINGLY))
    passes.borrowed.reset()
    protocol.begin(case)
    return torch.cat([output for output, _ in protocol.steps(case, SINGLY)], 1)


def _token_by_token(passes: Passes, found: Found) -> Trial:
    """After a prompt first, as a step far from position 0 tells most about a cause."""
    if passes.singly:
        return entries_are_kept(passes, found.protocol)
    trial = _judged(passes, found, passes.case(sum(found.chunks)), found.chunks, found.run)
    if not trial.fault and found.chunks == PROBE:
        trial = _trial(passes, found, passes.case(len(SINGLY)), SINGLY)
        if (case := passes.case(sum(PROBE))).pairs:  # if it is causal without a mask too, so must its cache be
            trial = _and_if_it_runs(trial, passes, found, case.unmasked(), PROBE)
    elif not trial.fault:
        trial = _step(passes, found)
    return replace(trial, phrase=f"cache: {found.protocol}", passed=found.protocol.arguments)


def _step(passes: Passes, found: Found) -> Trial:
    """A cache may fail aloud on chunks. One that takes chunks and fails on a single token cannot generate."""
    case = passes.case(sum(PROBE))
    try:
        return _trial(passes, found, case, PROBE)
    except REFUSALS as error:
        if found.doubt or isinstance(error, NotRun):
            raise
        evidence = f"Observed: chunks of {list(found.chunks)} give the full pass, and chunks of {list(PROBE)} raise."
        return Trial(torch.empty(0), passes.full(case), STEP_FAILS.seen(describe(error), evidence, [place_of(error)]))


def _chunks(passes: Passes, found: Found) -> Trial:
    return _trial(passes, found, passes.case(sum(UNEVEN)), UNEVEN)


def _padded(passes: Passes, found: Found) -> Trial:
    if not (passes.pads("x") or passes.pads("memory") or "memory" in passes.whole.pad_ids):
        raise NotOffered("it takes no padding")
    chunks = (4, 1, 1)
    case = passes.case(sum(chunks), batch=max(passes.batch, 2))
    for first in (0, 1):  # a query that sees nothing but padding may give NaN, which would spread
        padding = {stream: torch.zeros(x.shape[:2], dtype=torch.bool) for stream, x in case.inputs.items()}
        padding["x"][-1, first : first + 2] = True
        padding.get("memory", torch.zeros(1, 2))[0, -2:] = True
        taken = {stream: mask for stream, mask in padding.items() if stream != "x" or passes.pads("x")}
        case = case.with_masks(taken, case.pairs)
        if passes.full(case).isfinite().all():
            break
    try:
        return _trial(passes, found, case, chunks)
    except (RuntimeError, ValueError, AssertionError):
        return _trial(passes, replace(found, protocol=replace(found.protocol, new_keys_only=True)), case, chunks)


def _long(passes: Passes, found: Found) -> Trial:
    """Single steps across the edge of a window, and then after a prompt that is longer than the window."""
    windows = [value for name, value in passes.numbers if WINDOW(name) and 2 < value <= WIDEST_WINDOW]
    windows = [each for each in windows if each < LONG or passes.affords(each)]
    context = passes.context or LONG
    window = min(windows, default=0)
    for length in sorted({max(window + 4, LONG), min(context, LONG), window + 4}, reverse=True):
        if length > sum(UNEVEN) and passes.runs(case := passes.case(length, batch=1)):
            break
    else:
        raise NotRun(f"its full pass takes no more than {sum(UNEVEN)} positions")
    trial = _trial(passes, found, case, (length - 2, 1, 1))
    if 0 < window <= length - 4 and not trial.fault:
        trial = _trial(passes, found, prefix(case, window + 4), (window - 1, 1, 1, 1, 1, 1))
        trial = _and_if_it_runs(trial, passes, found, prefix(case, window + 4), (window - 1, 3, 2))
    if passes.may_recur and not trial.fault and passes.runs(case := passes.case(sum(ACROSS_CHUNKS), batch=1)):
        trial, length = _and_if_it_runs(trial, passes, found, case, ACROSS_CHUNKS), max(length, sum(ACROSS_CHUNKS))
    return replace(trial, phrase=f"cache tried up to {length} positions")


def _second_prompt(passes: Passes, found: Found) -> Trial:
    protocol, module = found.protocol, passes.borrowed.module
    if not (protocol.holder or protocol.positions or resets(module) or names.methods(module, names.SET_UP)):
        raise NotRun("no way to empty the cache was found")
    first, second, chunks = passes.case(4), passes.case(3, seed=1), (1, 1, 1) if passes.singly else (2, 1)
    expected = expected_of(passes, second, chunks)
    passes.borrowed.reset()
    protocol.begin(first)
    list(protocol.steps(first, (1, 1, 1, 1) if passes.singly else (3, 1)))
    empty_cache(module)
    try:
        run = fed(passes, protocol, second, chunks, expected, fresh=False) if resets(module) else None
    except REFUSALS:  # emptying may take the cache away
        run = None
    if run is None:
        set_up_cache(module, len(first.x), first.sizes.length)
        run = fed(passes, protocol, second, chunks, expected, fresh=False)
    if not (run.holds or fed(passes, protocol, second, chunks, expected).holds):
        raise NotRun("it differs on a first prompt already")
    emptied = "the cache was emptied" if resets(module) or protocol.holder else "positions went back to 0"
    evidence = f"Observed: alone, the second prompt gives the full pass's result. After the first, and after {emptied}"
    evidence += f", it is off by {difference(*run.joined()):.2g}."
    places = [defined_at(each) for each in resets(module)[:1] or [module]]
    return Trial(*run.joined(), None if run.holds else STALE.seen("", evidence, places))


def _trial(passes: Passes, found: Found, case: Case, chunks: Sequence[int]) -> Trial:
    run = fed(passes, found.protocol, case, chunks, expected_of(passes, case, chunks))
    return _judged(passes, found, case, chunks, run)


def _and_if_it_runs(trial: Trial, passes: Passes, found: Found, case: Case, chunks: Sequence[int]) -> Trial:
    with contextlib.suppress(*REFUSALS):
        return trial if trial.fault else _trial(passes, found, case, chunks)
    return trial


def _judged(passes: Passes, found: Found, case: Case, chunks: Sequence[int], run: Fed) -> Trial:
    if run.holds:
        return Trial(*run.joined())
    if found.doubt:
        raise NotRun(f"it differs from the full pass, but {found.doubt}")
    if not all(each.isfinite().all() for each in run.expected):
        raise NotRun("its full pass is not finite")
    unpadded = case.with_masks(None, case.pairs)
    if not all(passes.extends(unpadded, stop) for _, stop in spans(chunks)[: min(run.right + 1, len(chunks) - 1)]):
        raise NotRun("in the full pass, a position's output depends on the length or on later positions")
    fault = _fault(passes, found.protocol, case, chunks[: run.right + 1], run)
    if run.right == 0 and fault.cause not in CERTAIN:
        raise NotRun("its first cached call differs from the full pass, so it may be meant to be called otherwise")
    return Trial(*run.joined(), fault)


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


TRIALS = {
    Rule.TOKEN_BY_TOKEN: _token_by_token,
    Rule.CHUNKS: _chunks,
    Rule.PADDED_CACHE: _padded,
    Rule.LONG_CACHE: _long,
    Rule.SECOND_PROMPT: _second_prompt,
}
