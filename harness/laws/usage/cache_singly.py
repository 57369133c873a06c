"""A module that takes one token at a time has no full pass. Each of its attentions is held to the definition of a
cache: a query attends to the keys and values of all steps so far, each as it was when it was new.
"""

import torch
from torch import Tensor

from ...core.case import Case
from ...core.causes import Finding
from ...core.clause import NotRun
from .cache import Protocol
from .cache_blame import Step, blame
from .cache_causes import KEY_POSITIONS
from .listening import Attended, Listener
from .passes import Passes, same

LENGTH = 6


def lost_entries(passes: Passes, protocol: Protocol) -> Finding | None:
    steps = _heard(passes, protocol, passes.case(LENGTH, batch=1))
    if not steps[0] or any(each.values is None for each in steps[0]):
        raise NotRun("it has no full pass, and its attentions were not recognised")
    defined = [_as_defined(history) for history in zip(*steps, strict=True)]
    actual, expected = (torch.cat([_entries(each).flatten() for each in side]) for side in (steps[-1], defined))
    if same(actual, expected):
        return _positions_are_relative(passes, protocol)
    evidence = f"Observed: at position {LENGTH - 1}, an attention's entries are not those of the steps so far."
    return blame(Step(steps[-1], defined, ()), evidence)


def _positions_are_relative(passes: Passes, protocol: Protocol) -> Finding | None:
    """If one token stands everywhere and its values are alike, its scores can depend on the distance alone."""
    case = passes.case(LENGTH, batch=1)
    firsts = [step[0] for step in _heard(passes, protocol, case.with_inputs(x=case.x[:, [0] * LENGTH]))]
    keys, values = _entries(firsts[-1]).tensor_split([firsts[-1].keys.shape[1]], 1)
    if not same(values, values[:1].expand_as(values)) or keys.shape[1] != firsts[-1].queries.shape[1]:
        return None  # positions are added to the input, or heads share keys in a way that is not seen here
    actual, expected = (step.keys[step.seen[0]][-3:] @ step.queries[0] for step in (firsts[-1], firsts[2]))
    evidence = f"Observed: among copies of one token, a distance has other scores at position {LENGTH - 1} than at 2."
    return None if same(actual, expected) else KEY_POSITIONS.seen("", evidence, [firsts[-1].place])


def _heard(passes: Passes, protocol: Protocol, case: Case) -> list[list[Attended]]:
    passes.borrowed.reset()
    protocol.begin(case)
    with Listener(passes.borrowed.paths) as listener:
        return [listener.take() for _ in protocol.steps(case, [1] * LENGTH)]


def _entries(attended: Attended) -> Tensor:
    """The keys and values that the last query sees, [key, features]."""
    assert attended.values is not None
    return torch.cat([attended.keys, attended.values], 1)[attended.seen[-1]]


def _as_defined(history: tuple[Attended, ...]) -> Attended:
    """One attention's last step, had it seen the entry that was newest at each step."""
    last = history[-1]
    count = int(last.seen.sum()) if _has_window(history) else len(history)
    newest = torch.stack([_entries(step)[-1] for step in history])[-count:]
    keys, values = newest[newest.any(1)].tensor_split([last.keys.shape[1]], 1)  # an empty slot is no entry
    return Attended(last.queries, keys, values, torch.ones(len(last.weights), 1, len(keys)), last.place)


def _has_window(history: tuple[Attended, ...]) -> bool:
    counts = [int(step.seen.sum()) for step in history]
    return counts[-1] > 2 and counts == [min(count, counts[-1]) for count in range(1, len(counts) + 1)]
