"""Settle how a loop is called and what it returns, by the first token that it generates."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from ...core.clause import NotRun
from ...tracing.ops import REFUSALS, describe
from . import names
from .generation import COUNT, Generation, first
from .loop import Loop, Option, Rows
from .loop_search import readings, vocabulary_of
from .passes import Passes
from .script import CutOff, Script, Scripted, find_head

NEW_TOKENS = names.pattern(r"new|steps|gen")
START = names.pattern(Option.START.value)


class Runaway(Exception):
    def __init__(self, generation: Generation, passes: int) -> None:
        self.generation, self.passes = generation, passes

    def give_up(self) -> None:
        raise NotRun(f"it takes no limit, and was cut off after {self.passes} passes")


def find_generation(passes: Passes, name: str, function: Callable[..., Any]) -> Generation:
    """The first call that starts with the right tokens or, failing that, the first that runs the model."""
    if "x" not in passes.whole.tokens:
        raise NotRun("its full pass does not take token ids")
    head = find_head(passes)
    vocabulary = vocabulary_of(passes, function, head.words)
    script = Script(vocabulary.words[::2] if len(vocabulary.words) >= 12 else vocabulary.words)
    running: list[Generation] = []
    errors = []
    for loop in chain.from_iterable(map(_greedy_modes, readings(passes, name, function, vocabulary))):
        try:
            generation, starts_right = _tried(Generation(passes, head, vocabulary, loop, script))
        except Runaway:
            raise
        except REFUSALS as error:
            errors.append(str(error) if isinstance(error, NotRun) else f"it fails with {describe(error)}")
            continue
        if starts_right:
            return generation
        running.append(generation)
        if loop.layout.takes_rows:  # a wrong layout would not have come this far
            break
    if not running:
        raise NotRun(errors[0])
    return running[0]


def _greedy_modes(loop: Loop) -> Iterator[Loop]:
    """Its own switch if it has one. Otherwise the script makes any sampler greedy."""
    switches = {Option.SAMPLE: False, Option.GREEDY: True}
    if own := {option: value for option, value in switches.items() if option in loop.options}:
        yield replace(loop, given=own)
        return
    if Option.TEMPERATURE in loop.options:
        yield replace(loop, given={Option.TEMPERATURE: 0.0})
    yield loop


def _tried(generation: Generation) -> tuple[Generation, bool]:
    loop, case = generation.loop, generation.case()
    limit = COUNT if NEW_TOKENS(loop.options.get(Option.LIMIT, "")) else COUNT + case.sizes.length
    rows, draws = _rows(generation, limit)
    if generation.has_source:
        loop = replace(loop, start=_start(generation, rows))
        case = replace(generation, loop=loop).case()
    echoes = first(rows, case.sizes.length) == case.x.tolist()
    new = [row[case.sizes.length * echoes :] for row in rows]
    counts_prompt = limit > COUNT and abs(len(new[0]) - COUNT) < abs(len(new[0]) - limit)
    generation = replace(
        generation, loop=replace(loop, echoes=echoes, counts_prompt=counts_prompt, draws=draws), opening=first(new)
    )
    return generation, first(new, 1) == generation.greedy(case, 1)


def _rows(generation: Generation, limit: int) -> tuple[Rows, bool]:
    """With whether it drew any token."""
    case = generation.case()
    generation.passes.borrowed.reset()
    scripted = Scripted(generation.head, generation.script)
    try:
        with scripted:
            rows = generation.loop.rows(case, limit)
    except (CutOff, *REFUSALS):
        if scripted.has_run_away(case, limit):  # it may also have run into the end of its positions
            raise Runaway(generation, scripted.passes) from None
        if scripted.calls > generation.head.calls * limit * 20:
            raise NotRun("it was cut off, as it kept calling torch without running the model") from None
        raise
    if not scripted.passes:
        raise NotRun("it does not run this module's head")
    return rows, bool(scripted.draws)


def _start(generation: Generation, rows: Rows) -> int:
    """The decoder's first token: the one that the result starts with, or the one that explains its first word."""
    if rows[0][:1] and rows[0][0] not in generation.script.words:
        return rows[0][0]
    own = [value for name, value in generation.passes.numbers if START(name)]
    for start in dict.fromkeys([generation.vocabulary.start, *own, 0, 1, 2]):
        case = replace(generation, loop=replace(generation.loop, start=start)).case()
        if generation.greedy(case, 2) == first(rows, 2):
            return start
    raise NotRun("the decoder's first token could not be found")
