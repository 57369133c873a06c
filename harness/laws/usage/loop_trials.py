"""A loop that is greedy stays so: for any limit, in any batch, up to each row's own end token."""

import contextlib
from dataclasses import replace

import torch

from ...core.case import Case
from ...core.clause import NotRun
from ...core.usage import Rule, Trial
from . import loop_causes as causes
from .generation import COUNT, PROMPT, Generation, first, tokens
from .greedy import confirmed
from .loop import Layout, Option, Rows
from .passes import NotOffered
from .script import Scripted

LONGEST_CONTEXT = 1024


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
        is_known = not seed and min(map(len, generation.opening)) == COUNT
        free = generation.opening if is_known else generation.greedy(case)
        if free[0][1] != free[0][0] and all(free[0][1] not in row[:4] for row in free[1:2]):
            break
    ends = (free[0][1], *(row[3] for row in free[1:2] if row[3] not in free[0][:1]))
    scripted = generation.with_script(ends=ends, end=token)
    expected = [row[: [*(each in ends for each in row), True].index(True)] for row in free]
    raw = first(scripted.run(case, options={Option.END: token}))
    rows = [[each for each in row if each in generation.script.words] for row in raw]
    if rows == expected:
        trial = _end_at_once(generation, token)
        return _end_in_prompt(generation, token) if told and not trial.fault else trial
    evidence = f"with end token {token} it gives {raw}, where the words before each row's end are {expected}."
    if any(len(row) < len(wanted) for row, wanted in zip(rows, expected, strict=True)):
        return tokens(rows, expected, generation.fault(causes.STOPS_EARLY, evidence))
    alone = scripted.run(case.rows([0]), options={Option.END: token})[0]
    if sum(each in generation.script.words for each in alone) == len(expected[0]):
        return tokens(rows, expected, generation.fault(causes.RUNS_ON, evidence))
    if not told:
        raise NotOffered(f"it does not stop at {token}, which may not be meant as its end token")
    return tokens(rows, expected, generation.fault(causes.END_IGNORED, evidence))


def _end_at_once(generation: Generation, token: int) -> Trial:
    """The first token often comes from a pass of its own, outside the loop that tests for the end."""
    case, ends = generation.case(), tuple({row[0] for row in generation.opening})
    raw = generation.with_script(ends=ends, end=token).run(case, 3, {Option.END: token})
    rows = [[each for each in row if each in generation.script.words] for row in raw]
    evidence = f"where the first new token is the end token {token}, it gives {raw[0]}."
    return tokens(rows, [[] for _ in rows], generation.fault(causes.END_IGNORED, evidence) if any(rows) else None)


def _end_in_prompt(generation: Generation, token: int) -> Trial:
    """A prompt may hold end tokens, as padding or between turns."""
    case = generation.case()
    if not generation.has_source:
        case.x[:, 1] = token
    rows = first(generation.run(case, 2, {Option.END: token}), 2)
    expected = generation.verified(case, rows) if min(map(len, rows)) == 2 else generation.greedy(case, 2)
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
    if generation.passes.left_source:
        raise NotRun("padding changes its tokens, but as the decoder of a source it may not be meant for prompts")
    is_seen = loop.masks and padded(shift, generation.vocabulary.start) != rows
    cause = causes.PADDING_SEEN if is_seen or generation.has_source else causes.PADDING_COUNTS
    evidence = f"a row gives {expected[1]} alone, and {rows[1]} with two tokens of padding."
    return tokens(rows, expected, generation.fault(cause, evidence))


def second_call(generation: Generation) -> Trial:
    earlier, case = generation.case(), generation.case(PROMPT - 1, seed=1)
    generation.run(earlier, 2)
    with Scripted(generation.head, generation.script):
        rows = first(generation.loop(case, 3), 3)
    expected = generation.verified(case, rows)
    if rows != expected and first(generation.run(case, 3), 3) != expected:
        raise NotRun("this prompt is not greedy on a first call either")
    evidence = f"a prompt gives {expected[0]} at first, and {rows[0]} after a call with another prompt."
    return tokens(rows, expected, None if rows == expected else generation.fault(causes.STALE, evidence))


@confirmed
def crop(generation: Generation) -> Trial:
    """Only keeping the oldest tokens is blamed. Any other way past the context may be a design."""
    if generation.has_source:
        raise NotOffered("it takes no prompt for the decoder")
    told = Option.CONTEXT in generation.loop.options
    context = PROMPT if told else generation.passes.context
    if context and not told and (context > LONGEST_CONTEXT or not generation.passes.affords(context)):
        raise NotRun(f"its context of {context} tokens is too long to fill")
    if not context or (not told and generation.passes.runs(_one(generation, context + 1))):
        raise NotOffered("no stated context ends its full pass")
    # A long prompt is costly, so it starts past the context and gets fewer tokens.
    case, count = (_one(generation, context), 3) if told else (_one(generation, context + 1), 2)
    generation.passes.borrowed.reset()
    with Scripted(generation.head, generation.script):
        limit = count + generation.loop.counts_prompt * case.sizes.length
        (result,) = generation.loop.rows(case, limit, {Option.CONTEXT: context})
    rows, expected = [result[-count:]], generation.greedy(case, count, slice(-context, None))
    if rows == expected or (told and rows == generation.greedy(case, count)):
        whole = case.x[0].tolist() * generation.loop.echoes + rows[0]
        evidence = f"past a context of {context} it returns {len(result)} tokens, where {len(whole)} were due."
        fault = generation.fault(causes.PROMPT_LOST, evidence) if result != whole else None
        return tokens([result], [whole], fault, f"generation tried past a context of {context}")
    if rows != generation.greedy(case, count, slice(context)):
        raise NotRun("past the context it stops, or follows a rule of its own")
    evidence = f"past a context of {context} it gives {rows[0]}, where the newest tokens give {expected[0]}."
    return tokens(rows, expected, generation.fault(causes.KEEPS_OLDEST, evidence))


def _one(generation: Generation, length: int) -> Case:
    return generation.passes.causal(generation.case(length).rows([0]))


TRIALS = {
    Rule.LIMIT: limit,
    Rule.END: end,
    Rule.PADDED_PROMPTS: padded_prompts,
    Rule.SECOND_CALL: second_call,
    Rule.CROP: crop,
}
