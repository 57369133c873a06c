"""A generation loop is the argmax loop over the module's own full pass: for any limit, in any batch, to each row's end.

Both get the same scripted logits (`laws/usage/script.py`), so the tokens must be equal, with no statistics.
"""

import contextlib
import functools
from dataclasses import replace
from functools import partial

import torch

from transformer_spec.core.clause import Broken, Need, NotRun, clause
from transformer_spec.laws.usage import loop_causes as causes
from transformer_spec.laws.usage.generation import COUNT, PROMPT, first
from transformer_spec.laws.usage.greedy import why_not_greedy
from transformer_spec.laws.usage.loop import Layout, Option
from transformer_spec.laws.usage.passes import NotOffered
from transformer_spec.laws.usage.script import CutOff, Scripted
from transformer_spec.tracing.ops import REFUSALS

law = partial(clause, source="the module's own full pass", needs=[Need.GENERATION], met_in="decoding.py:greedy_decode")
LONGEST_CONTEXT = 1024
BEAMS, STEPS = 3, 4


def twice(experiment):
    """A fault must show again with other words, in case one of the first meant something to the loop."""

    @functools.wraps(experiment)
    def test(loop):
        try:
            experiment(loop)
        except Broken:
            with_other_words = loop.with_other_words()
            try:
                experiment(with_other_words)
            except Broken:
                pass
            else:
                return
            raise

    return test


def words_in(loop, rows):
    """Without end tokens and padding."""
    return [[each for each in row if each in loop.script.words] for row in rows]


@law(
    "generation.greedy-is-argmax",
    why="Any other token was not the model's choice, however fluent the text looks.",
    formula="x[t + 1] = argmax forward(x[:t + 1])[t]",
)
def test_greedy_generation_is_the_argmax_loop(loop):
    """Greedy generation appends the argmax of the full pass's last logits, and repeats, with a cache or without."""
    hold_to_the_argmax(loop)
    call = loop.loop
    said = f"{call.name}() takes {call.layout.value}, and returns {'with' if call.echoes else 'without'} the prompt"
    loop.passes.note(said, *call.fixed, *(call.options[option] for option in call.given))
    if name := call.options.get(Option.CACHE):
        try:
            hold_to_the_argmax(replace(loop, loop=replace(call, fixed={**call.fixed, name: False}), opening=[]))
        except Broken:
            raise
        except (CutOff, *REFUSALS):
            loop.passes.notes.left_out.append(f"{call.name}() with {name}=False")
        else:
            loop.passes.note("", name)


@twice
def hold_to_the_argmax(loop):
    prompts = loop.case()
    rows = loop.opening or first(loop.run(prompts))
    argmax = loop.verified(prompts, rows)
    argmax = [row[: max(len(got), 1)] for row, got in zip(argmax, rows, strict=True)]  # the length is judged apart
    if rows != argmax:
        raise Broken(why_not_greedy(loop, prompts, rows, argmax))


@law(
    "generation.limit-is-exact",
    why="One token more can overrun the table of positions, and a loop with no limit may never end.",
)
@twice
def test_the_length_limit_is_exact(loop):
    """With no end token, a loop gives exactly as many tokens as its limit allows."""
    name, counted = (
        loop.needs(Option.LIMIT),
        "the prompt and the new tokens" if loop.loop.counts_prompt else "new tokens",
    )
    given = {3: new_tokens(loop, 3)}
    with contextlib.suppress(RuntimeError, ValueError):  # a loop may refuse so few
        given[1] = new_tokens(loop, 1)
    if any(asked != count for asked, count in given.items()):
        asked = f"where `{name}` counts {counted} and leaves room for {[*given]}"
        raise Broken(loop.fault(causes.LIMIT, f"{asked}, it gives {[*given.values()]} new tokens."))
    loop.passes.note(f"`{name}` counts {counted}", name)


def new_tokens(loop, count):
    """An end token that closes a row at its limit is not counted."""
    loop.passes.borrowed.reset()
    scripted = Scripted(loop.head, loop.script)
    try:
        with scripted:
            row = loop.loop(loop.case(), count)[0]
    except (CutOff, *REFUSALS):
        if not scripted.has_run_away(loop.case(), count):
            raise
        evidence = f"`{loop.needs(Option.LIMIT)}` was below 10, and no end token came."
        raise Broken(loop.fault(causes.RUNAWAY, evidence, str(scripted.passes))) from None
    words = len(words_in(loop, [row])[0])
    return count if words <= count <= len(row) <= words + 1 else len(row)


@law(
    "generation.rows-stop-at-their-end",
    why="Rows end at different steps, and a test with one row shows nothing of that.",
)
def test_each_row_stops_at_its_own_end_token(loop):
    """Each row stops at the first end token that it generates, and stays stopped."""
    is_told = Option.END in loop.loop.options
    if not (is_told or loop.vocabulary.ends):
        raise NotOffered("it names no end token")
    end = loop.vocabulary.end if is_told else loop.vocabulary.ends[0]
    prompts, free = prompts_that_part_ways(loop)
    replaced = (free[0][1], *(row[3] for row in free[1:2] if row[3] not in free[0][:1]))
    ending = loop.with_script(ends=replaced, end=end)  # row 0 ends at its second token, and the others later or never
    due = [row[: [*(each in replaced for each in row), True].index(True)] for row in free]
    raw = first(ending.run(prompts, options={Option.END: end}))
    if (rows := words_in(loop, raw)) != due:
        evidence = f"with end token {end} it gives {raw}, where the words before each row's end are {due}."
        if any(len(row) < len(wanted) for row, wanted in zip(rows, due, strict=True)):
            raise Broken(loop.fault(causes.STOPS_EARLY, evidence))
        if len(words_in(loop, ending.run(prompts.rows([0]), options={Option.END: end}))[0]) == len(due[0]):
            raise Broken(loop.fault(causes.RUNS_ON, evidence))
        if not is_told:
            raise NotOffered(f"it does not stop at {end}, which may not be meant as its end token")
        raise Broken(loop.fault(causes.END_IGNORED, evidence))
    hold_an_end_at_once(loop, end)
    if is_told:
        hold_an_end_in_the_prompt(loop, end)
        loop.passes.note("", loop.needs(Option.END))


def prompts_that_part_ways(loop):
    """With their greedy tokens. The first row's second token comes nowhere else early on."""
    for seed in range(8):
        prompts = loop.case(seed=seed)
        free = loop.opening if not seed and min(map(len, loop.opening)) == COUNT else loop.greedy(prompts)
        if free[0][1] != free[0][0] and all(free[0][1] not in row[:4] for row in free[1:2]):
            break
    return prompts, free


def hold_an_end_at_once(loop, end):
    """The first token often comes from a pass of its own, outside the loop that tests for the end."""
    ending = loop.with_script(ends=tuple({row[0] for row in loop.opening}), end=end)
    if any(words_in(loop, raw := ending.run(loop.case(), 3, {Option.END: end}))):
        raise Broken(
            loop.fault(causes.END_IGNORED, f"where the first new token is the end token {end}, it gives {raw[0]}.")
        )


def hold_an_end_in_the_prompt(loop, end):
    """A prompt may hold end tokens, as padding or between turns."""
    prompts = loop.case()
    if not loop.has_source:
        prompts.x[:, 1] = end
    rows = first(loop.run(prompts, 2, {Option.END: end}), 2)
    due = loop.verified(prompts, rows) if min(map(len, rows)) == 2 else loop.greedy(prompts, 2)
    if min(map(len, words_in(loop, rows))) < 2:
        evidence = f"after {prompts.x[0].tolist()}, with end token {end}, it gives {rows[0]} in place of {due[0]}."
        raise Broken(loop.fault(causes.END_IN_PROMPT, evidence))
    if rows != due:
        raise NotRun("it reads an end token in the prompt in its own way")


@law(
    "generation.padded-row-equals-alone",
    why="Otherwise an answer depends on the length of the other prompts in the batch.",
)
@twice
def test_a_padded_row_gets_what_it_gets_alone(loop):
    """A row in a padded batch gets the tokens that it gets alone."""
    call, stream = loop.loop, "memory" if loop.has_source else "x"
    is_told = call.masks or call.layout is Layout.LISTS
    if not (call.layout.takes_rows and (is_told or stream in loop.passes.whole.pad_ids) and loop.passes.batch > 1):
        raise NotOffered("it takes no padding")
    prompts = loop.case()
    short = prompts.with_inputs(**{stream: prompts.inputs[stream][:, 2:]})
    alone = loop.greedy(prompts.rows([0]), 3) + loop.greedy(short, 3)[1:]

    def padded(side, pad):
        """All rows but the first lose two tokens."""
        ids, padding = prompts.inputs[stream].clone(), torch.zeros(prompts.inputs[stream].shape[:2], dtype=torch.bool)
        ids[1:, :2], padding[1:, :2] = pad, True
        if side == "right":
            ids[1:], padding[1:] = ids[1:].roll(-2, 1), padding[1:].roll(-2, 1)
        return first(loop.run(prompts.with_inputs(**{stream: ids}).with_masks({stream: padding}), 3), 3)

    sides = ["right"] if loop.has_source else ["left", "right"]
    for side in (side for side in sides if padded(side, loop.vocabulary.pad) == alone):
        loop.passes.note(f"prompts are padded on the {side}", *call.masks)
        return
    if not (is_told or loop.has_source):
        raise NotRun("it takes no mask, so it may not be meant for padded prompts")
    if loop.passes.left_source:
        raise NotRun("padding changes its tokens, but as the decoder of a source it may not be meant for prompts")
    rows = padded(sides[0], loop.vocabulary.pad)
    is_seen = loop.has_source or (call.masks and padded(sides[0], loop.vocabulary.start) != rows)
    evidence = f"a row gives {alone[1]} alone, and {rows[1]} with two tokens of padding."
    raise Broken(loop.fault(causes.PADDING_SEEN if is_seen else causes.PADDING_COUNTS, evidence))


@law("generation.calls-are-independent", why="A loop that does not empty its cache continues the previous text.")
def test_a_second_call_owes_nothing_to_the_first(loop):
    """A prompt gets the same tokens after another call as before it."""
    earlier, prompts = loop.case(), loop.case(PROMPT - 1, seed=1)
    loop.run(earlier, 2)
    with Scripted(loop.head, loop.script):  # with nothing reset in between
        rows = first(loop.loop(prompts, 3), 3)
    if rows == (argmax := loop.verified(prompts, rows)):
        return
    if first(loop.run(prompts, 3), 3) != argmax:
        raise NotRun("this prompt is not greedy on a first call either")
    evidence = f"a prompt gives {argmax[0]} at first, and {rows[0]} after a call with another prompt."
    raise Broken(loop.fault(causes.STALE, evidence))


@law(
    "generation.crop-keeps-the-newest",
    why="Fed the oldest, the model predicts the same token for ever.",
    met_in="modern/sampling.py:sample",
)
@twice
def test_cropping_keeps_the_newest_tokens(loop):
    """Past its context, a loop feeds the newest tokens, and returns them all.

    Only keeping the oldest is blamed. Any other way past the context may be a design.
    """
    if loop.has_source:
        raise NotOffered("it takes no prompt for the decoder")
    is_told = Option.CONTEXT in loop.loop.options
    context = PROMPT if is_told else loop.passes.context
    if context and not is_told and (context > LONGEST_CONTEXT or not loop.passes.affords(context)):
        raise NotRun(f"its context of {context} tokens is too long to fill")
    if not context or (not is_told and loop.passes.runs(one_prompt(loop, context + 1))):
        raise NotOffered("no stated context ends its full pass")
    # A long prompt is costly, so it starts past the context and gets fewer tokens.
    prompt, count = (one_prompt(loop, context), 3) if is_told else (one_prompt(loop, context + 1), 2)
    loop.passes.borrowed.reset()
    with Scripted(loop.head, loop.script):
        limit = count + loop.loop.counts_prompt * prompt.sizes.length
        (result,) = loop.loop.rows(prompt, limit, {Option.CONTEXT: context})
    rows, newest = [result[-count:]], loop.greedy(prompt, count, slice(-context, None))
    if rows != newest and not (is_told and rows == loop.greedy(prompt, count)):
        if rows != loop.greedy(prompt, count, slice(context)):
            raise NotRun("past the context it stops, or follows a rule of its own")
        evidence = f"past a context of {context} it gives {rows[0]}, where the newest tokens give {newest[0]}."
        raise Broken(loop.fault(causes.KEEPS_OLDEST, evidence))
    if result != (whole := prompt.x[0].tolist() * loop.loop.echoes + rows[0]):
        evidence = f"past a context of {context} it returns {len(result)} tokens, where {len(whole)} were due."
        raise Broken(loop.fault(causes.PROMPT_LOST, evidence))
    loop.passes.note(f"generation tried past a context of {context}")


def one_prompt(loop, length):
    return loop.passes.causal(loop.case(length).rows([0]))


@law(
    "generation.beams-keep-the-best",
    why="A search with wrong scores or a stale cache still returns plausible text.",
    met_in="modern/sampling.py:beam_search",
)
def test_beam_search_keeps_the_best_continuations(loop):
    """Beam search keeps the continuations with the largest sums of log-probabilities, so at width 1 it is greedy.

    With no end token all beams are equally long, so no length penalty matters and there is one right answer.
    """
    name, loop = loop.needs(Option.BEAMS), loop.with_script(spread=8)
    rows = first(loop.run(prompts := loop.case(), STEPS, {Option.BEAMS: BEAMS}), STEPS)
    if rows != (best := searched(loop, prompts, len(rows[0]))):
        evidence = f"with {name}={BEAMS} it gives {rows}, and a search over the full pass {best}."
        raise Broken(loop.fault(causes.BEAMS, evidence))
    loop.passes.note("", name)


def searched(loop, prompts, steps):
    batch = len(prompts.x)
    prompts = prompts.rows([row for row in range(batch) for _ in range(BEAMS)])
    ids = prompts.x.view(batch, BEAMS, -1)
    scores = torch.tensor([0] + [-torch.inf] * (BEAMS - 1)).repeat(batch, 1)  # or every beam would be the same
    for _ in range(steps):
        logits = loop.logits(prompts.with_inputs(x=ids.flatten(0, 1))).view(batch, BEAMS, -1)
        scores, best = (scores[..., None] + logits).flatten(1).topk(BEAMS)
        parents, words = best // logits.shape[-1], best % logits.shape[-1]
        ids = torch.cat([ids[torch.arange(batch)[:, None], parents], words[..., None]], -1)
    return ids[:, 0, prompts.sizes.length :].tolist()
