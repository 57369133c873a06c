"""Greedy generation is the argmax loop: for any limit, in any batch, up to each row's own end token."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch

from ..core.case import Case
from ..core.causes import Finding
from ..core.clause import NotRun
from ..core.usage import Rule, Trial
from . import loop_causes as causes
from . import names
from .cache_causes import DIFFERS
from .cache_causes import blame as blame_step
from .cache_trials import step_of
from .generation import COUNT, PROMPT, Generation, first, tokens
from .listening import Attended, Listener
from .loop import Layout, Option, Rows
from .passes import NotOffered
from .script import Scripted

LONGEST_CONTEXT = 1024


def confirmed(trial: Callable[[Generation], Trial]) -> Callable[[Generation], Trial]:
    def twice(generation: Generation) -> Trial:
        result = trial(generation)
        again = trial(generation.with_other_words()) if result.fault else result
        return result if again.fault else again

    return twice


@confirmed
def greedy(generation: Generation) -> Trial:
    case, loop = generation.case(), generation.loop
    rows = first(generation.run(case))
    expected = generation.greedy(case)
    expected = [row[: max(len(got), 1)] for row, got in zip(expected, rows, strict=True)]  # the length is judged apart
    fault = None if rows == expected else _why_not_greedy(generation, case, rows, expected)
    returns = "with" if loop.echoes else "without"
    trial = tokens(rows, expected, fault, f"{loop.name}() takes {loop.layout.value}, and returns {returns} the prompt")
    return replace(trial, passed=(*loop.fixed, *(loop.options[option] for option in loop.given)))


def _why_not_greedy(generation: Generation, case: Case, rows: Rows, expected: Rows) -> Finding:
    passes = generation.passes
    if not passes.extends(passes.case(PROMPT), 2):
        raise NotRun("its full pass sees later positions, so the loop may be meant to differ")
    row = next(n for n, pair in enumerate(zip(rows, expected, strict=True)) if pair[0] != pair[1])
    evidence = f"after {case.x[row].tolist()} it gives {rows[row]}, and the argmax loop over the full pass"
    evidence += f" {expected[row]}. Both had the logits scrambled alike, so that a small error changes the token."
    for context, cause in ((slice(1), causes.FIRST_POSITION), (slice(-1), causes.EARLIER_POSITION)):
        if (context.stop > 0 or not generation.has_source) and rows == generation.greedy(case, len(rows[0]), context):
            return generation.fault(cause, evidence)
    if rows == generation.greedy(case, len(rows[0]), slice(-1, None)) or _forgets(generation, case, rows):
        return generation.fault(causes.FORGETS, evidence)
    fault = generation.fault(causes.NOT_GREEDY, evidence)
    if (found := _first_wrong_pass(generation, case.rows([row]), fault.evidence)) and found.cause is not DIFFERS:
        return found
    if first(rows, 1) != first(expected, 1) and Option.TOP_K not in generation.loop.options:
        raise NotRun("even its first token is not the full pass's, so it may be meant to be called otherwise")
    return fault


def _forgets(generation: Generation, case: Case, rows: Rows) -> bool:
    """Whether it reads the prompt, and from then on the last token alone."""
    start = generation.greedy(case, 1)
    rest = generation.greedy(case.with_inputs(x=torch.tensor(start)), len(rows[0]) - 1, slice(-1, None))
    return rows == [one + others for one, others in zip(start, rest, strict=True)]


def _first_wrong_pass(generation: Generation, case: Case, evidence: str) -> Finding | None:
    """Its own passes are judged as a cache's steps are."""
    passes, listener = generation.passes, Listener(generation.passes.borrowed.paths)
    steps: list[list[Attended]] = []
    passes.borrowed.reset()
    with Scripted(generation.head, generation.script, after_pass=lambda: steps.append(listener.take())), listener:
        new = generation.loop(case, COUNT)[0][:COUNT]
    if len(steps) - len(new) not in (0, 1):  # not one pass for each token
        return None
    for count, heard in enumerate(steps[: len(new)]):
        ids = torch.cat([case.x, torch.tensor([new[:count]], dtype=torch.long)], 1)
        found = blame_step(step_of(passes, passes.causal(case.with_inputs(x=ids)), heard), evidence)
        if found.places:
            return found
    return None


@confirmed
def limit(generation: Generation) -> Trial:
    name, case = generation.needs(Option.LIMIT), generation.case()
    asked, counts = [], []
    for count in (3, 1):
        with contextlib.suppress(*(RuntimeError, ValueError) * (count == 1)):  # a loop may refuse so few
            row = generation.run(case, count)[0]
            words = sum(token in generation.script.words for token in row)
            counts.append(count if words <= count <= len(row) <= words + 1 else len(row))  # an end token may close it
            asked.append(count)
    counted = "the prompt and the new tokens" if generation.loop.counts_prompt else "new tokens"
    evidence = f"where `{name}` counts {counted} and leaves room for {asked}, it gives {counts} new tokens."
    fault = generation.fault(causes.LIMIT, evidence) if counts != asked else None
    return replace(tokens([counts], [asked], fault, f"`{name}` counts {counted}"), passed=(name,))


def end(generation: Generation) -> Trial:
    """Row 0 is made to end at its second token, and the other rows later or never."""
    told = Option.END in generation.loop.options
    if not (told or generation.vocabulary.ends):
        raise NotOffered("it names no end token")
    token = generation.vocabulary.end if told else generation.vocabulary.ends[0]
    for seed in range(8):
        case = generation.case(seed=seed)
        free = generation.greedy(case)
        if free[0][1] != free[0][0] and all(free[0][1] not in row[:4] for row in free[1:2]):
            break
    ends = (free[0][1], *(row[3] for row in free[1:2] if row[3] not in free[0][:1]))
    scripted = generation.with_script(ends=ends, end=token)
    expected = [row[: [*(each in ends for each in row), True].index(True)] for row in free]
    raw = first(scripted.run(case, options={Option.END: token}))
    rows = [[each for each in row if each in generation.script.words] for row in raw]
    if rows == expected:
        return tokens(rows, expected) if not told else _end_in_prompt(generation, token)
    evidence = f"with end token {token} it gives {raw}, where the words before each row's end are {expected}."
    if any(len(row) < len(wanted) for row, wanted in zip(rows, expected, strict=True)):
        return tokens(rows, expected, generation.fault(causes.STOPS_EARLY, evidence))
    alone = scripted.run(case.rows([0]), options={Option.END: token})[0]
    if sum(each in generation.script.words for each in alone) == len(expected[0]):
        return tokens(rows, expected, generation.fault(causes.RUNS_ON, evidence))
    if not told:
        raise NotOffered(f"it does not stop at {token}, which may not be meant as its end token")
    return tokens(rows, expected, generation.fault(causes.END_IGNORED, evidence))


def _end_in_prompt(generation: Generation, token: int) -> Trial:
    """A prompt may hold end tokens, as padding or between turns."""
    case = generation.case()
    if not generation.has_source:
        case.x[:, 1] = token
    rows, expected = first(generation.run(case, 2, {Option.END: token}), 2), generation.greedy(case, 2)
    stops = not all(each in generation.script.words for row in rows for each in [*row, -1][:2])
    if rows != expected and not stops:
        raise NotRun("it reads an end token in the prompt in its own way")
    evidence = f"after {case.x[0].tolist()}, with end token {token}, it gives {rows[0]} in place of {expected[0]}."
    trial = tokens(rows, expected, generation.fault(causes.END_IN_PROMPT, evidence) if stops else None)
    return replace(trial, passed=(generation.needs(Option.END),))


@confirmed
def padded_prompts(generation: Generation) -> Trial:
    loop, stream = generation.loop, "memory" if generation.has_source else "x"
    is_told = loop.masks or loop.layout is Layout.LISTS or stream in generation.passes.whole.pad_ids
    if not (loop.layout.takes_rows and is_told and generation.passes.batch > 1):
        raise NotOffered("it takes no padding")
    case = generation.case()
    short = case.with_inputs(**{stream: case.inputs[stream][:, 2:]})
    expected = generation.greedy(case.rows([0]), 3) + generation.greedy(short, 3)[1:]

    def padded(shift: int, pad: int) -> Rows:
        """All rows but the first lose two tokens, on the left or, once rolled, on the right."""
        ids, padding = case.inputs[stream].clone(), torch.zeros(case.inputs[stream].shape[:2], dtype=torch.bool)
        ids[1:, :2], padding[1:, :2] = pad, True
        ids[1:], padding[1:] = ids[1:].roll(shift, 1), padding[1:].roll(shift, 1)
        return first(generation.run(case.with_inputs(**{stream: ids}).with_masks({stream: padding}), 3), 3)

    shift, pad = -2 * generation.has_source, generation.vocabulary.pad
    rows = padded(shift, pad)
    if rows == expected or (not generation.has_source and padded(-2, pad) == expected):
        side = "left" if rows == expected and not shift else "right"
        return replace(tokens(expected, expected, None, f"prompts are padded on the {side}"), passed=(*loop.masks,))
    if not (loop.masks or generation.has_source or loop.layout is Layout.LISTS):
        raise NotRun("it takes no mask, so it may not be meant for padded prompts")
    is_seen = loop.masks and padded(shift, generation.vocabulary.start) != rows
    cause = causes.PADDING_SEEN if is_seen or generation.has_source else causes.PADDING_COUNTS
    evidence = f"a row gives {expected[1]} alone, and {rows[1]} with two tokens of padding."
    return tokens(rows, expected, generation.fault(cause, evidence))


def second_call(generation: Generation) -> Trial:
    earlier, case = generation.case(), generation.case(PROMPT - 1, seed=1)
    expected = generation.run(case, 3)
    generation.run(earlier, 3)
    with Scripted(generation.head, generation.script):
        rows = generation.loop(case, 3)
    evidence = f"a prompt gives {expected[0]} at first, and {rows[0]} after a call with another prompt."
    return tokens(rows, expected, None if rows == expected else generation.fault(causes.STALE, evidence))


def crop(generation: Generation) -> Trial:
    """Only keeping the oldest tokens is blamed. Any other way past the context may be a design."""
    if generation.has_source:
        raise NotOffered("it takes no prompt for the decoder")
    told = Option.CONTEXT in generation.loop.options
    context = PROMPT if told else names.stated_number(generation.loop.module, names.CONTEXT)
    if context and context > LONGEST_CONTEXT:
        raise NotRun(f"its context of {context} tokens is longer than {LONGEST_CONTEXT}")
    if not context or (not told and generation.passes.runs(_one(generation, context + 1))):
        raise NotOffered("no stated context ends its full pass")
    case = _one(generation, context)
    rows = generation.run(case, 3, {Option.CONTEXT: context})
    expected = generation.greedy(case, 3, slice(-context, None))
    if rows == expected or (told and rows == generation.greedy(case, 3)):
        return tokens(rows, rows, None, f"generation tried past a context of {context}")
    evidence = f"past a context of {context} it gives {rows[0]}, where the newest tokens give {expected[0]}."
    if rows == generation.greedy(case, 3, slice(context)):
        return tokens(rows, expected, generation.fault(causes.KEEPS_OLDEST, evidence))
    if generation.loop.echoes and 0 < len(rows[0]) < 3 and rows[0] == expected[0][-len(rows[0]) :]:
        return tokens(rows, expected, generation.fault(causes.PROMPT_LOST, evidence))
    raise NotRun("past the context it stops, or follows a rule of its own")


def _one(generation: Generation, length: int) -> Case:
    return generation.passes.causal(generation.case(length).rows([0]))


TRIALS = {
    Rule.LIMIT: limit,
    Rule.END: end,
    Rule.PADDED_PROMPTS: padded_prompts,
    Rule.SECOND_CALL: second_call,
    Rule.CROP: crop,
}
