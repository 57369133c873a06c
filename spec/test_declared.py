"""A module is held to what its arguments declare: that it is causal, a choice of path, or packed documents."""

import contextlib
import itertools
from dataclasses import replace
from inspect import signature

import torch

from transformer_spec.core.case import future
from transformer_spec.core.clause import ANY, Broken, NotRun, Undecided, clause
from transformer_spec.core.compare import COARSE, difference
from transformer_spec.laws import declared
from transformer_spec.spec.subjects import build
from transformer_spec.tracing.ops import REFUSALS, defined_at


def with_options(shape, sizes, seed):
    """The tutorial's attention, behind the arguments that others give theirs."""
    subject = build("attention", shape, sizes, seed)

    def forward(x, causal=False, doc_ids=None, positions=None, need_weights=False):
        hidden = future(len(x), len(x)).to(x.device) & causal
        doc_ids = doc_ids if positions is None else (positions == 0).cumsum(1)
        hidden = hidden if doc_ids is None else hidden | (doc_ids[0, :, None] != doc_ids[0]).to(x.device)
        result = subject.module(x, x, x, attn_mask=hidden, need_weights=need_weights)
        return result[0] if need_weights else result

    def call_with(case, values):
        return forward(case.x.transpose(0, 1), **values).transpose(0, 1)

    options = dict(list(signature(forward).parameters.items())[1:])
    plain = replace(subject, kind="module", widths={"x": shape.width}, padded=(), paired=(), design=None)
    return replace(plain, call=lambda case: call_with(case, {}), call_with=call_with, options=options)


SUBJECTS = {"with-options": with_options}


def on_itself(subject, case):
    """An attention of several inputs gets one tensor for all."""
    is_attention = subject.kind == "attention" and len(set(subject.widths.values())) == 1
    return case.with_inputs(**dict.fromkeys(case.inputs, case.x)) if is_attention else case


def moved(subject, case, changed, watched):
    """How far other inputs at some positions move the outputs at others. None if the call fails, or pools them."""
    x = case.x.clone()
    x[:, changed] = case.noise(x)[:, changed] if x.is_floating_point() else x.flip(1).roll(1, 0)[:, changed]
    with contextlib.suppress(*REFUSALS), torch.no_grad():
        one, again, other = (
            subject(on_itself(subject, case.with_inputs(x=each.clone()))) for each in (case.x, case.x, x)
        )
        if one.ndim == 3 and one.shape[:2] == x.shape[:2] and difference(again, one) <= COARSE:
            return difference(other[:, watched], one[:, watched])
    return None


def said(values):
    return " and ".join(f"`{name}={value}`" for name, value in values.items())


@clause(
    "declared.causal-hides-the-future",
    source="the module's own names",
    why="A flag that is left to a fused kernel is lost on the path that is written by hand.",
    met_in="masks.py:get_upper_triangular",
    kinds=ANY,
    slow=True,
)
def test_what_is_called_causal_is_causal_on_every_path(subject, case):
    """With a `causal` argument or attribute set, no output depends on a later position, whichever path is chosen."""
    causal = [{name: True} for name in declared.flags(subject, declared.CAUSAL)]
    causal += [{}] if declared.says_it_is_causal(subject) and not causal else []
    paths = [{}, *({name: on} for name in declared.flags(subject, declared.PATH) for on in (True, False))]
    gaps = []
    for flag, path in itertools.product(causal, paths):
        called = subject.given(**flag, **path) if flag or path else subject
        gaps.append(gap := moved(called, case.unmasked(), slice(-2, None), slice(None, -2)))
        if gap and gap > COARSE:
            detail = f"It is called with {said(flag | path)}" if flag else "Its attributes say that it is causal"
            evidence = f"Observed: other inputs at the last two positions move the earlier outputs by {gap:.2g}."
            raise Broken(declared.NOT_CAUSAL.seen(detail, evidence, [defined_at(subject.module)]))
    if all(gap is None for gap in gaps):
        raise NotRun("it takes no such call")


@clause(
    "declared.paths-agree",
    source="the module's own names",
    why="Asking for attention weights, or for a fused kernel, runs a second implementation that drifts from the first.",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=ANY,
    slow=True,
)
def test_a_flag_that_picks_a_path_changes_no_result(subject, case):
    """A flag such as `need_weights` or `use_flash` gives the same output whether it is on or off."""
    tried = False
    for name, masked in itertools.product(declared.flags(subject, declared.PATH), (case.unmasked(), case)):
        try:
            with torch.no_grad():
                on, off, again = (
                    subject.given(**{name: each})(masked.map_inputs(torch.clone)) for each in (True, False, False)
                )
        except REFUSALS:
            continue
        if on.shape != off.shape or difference(again, off) > COARSE:  # it returns the weights alone, or never repeats
            continue
        tried = True
        if (gap := difference(on, off)) > COARSE:
            evidence = f"Observed: the two outputs differ by {gap:.2g}."
            raise Broken(declared.OTHER_RESULT.seen(f"`{name}`", evidence, [defined_at(subject.module)]))
    if not tried:
        raise NotRun("it takes no such flag")


@clause(
    "declared.documents-stay-apart",
    source="the module's own names",
    why="Otherwise a packed document is trained on whatever happened to precede it.",
    met_in="masks.py:merge_masks",
    kinds=ANY,
    slow=True,
)
def test_packed_documents_owe_nothing_to_each_other(subject, case):
    """Given document ids or `cu_seqlens`, changing one document of a row leaves the other's outputs as they were."""
    row, gaps = case.unmasked().rows([0]) if subject.options else case, []
    ways = declared.packings(subject, 2, row.x.shape[1]) if subject.options else []
    for values, masked in itertools.product(ways, (row, with_an_empty_mask(subject, row))):
        gaps.append(gap := leak(subject.given(**values), masked))
        if gap and gap > COARSE:
            beside = " Beside it stands a mask that hides nothing." if masked.padding else ""
            evidence = f"Observed: other inputs in one document move the other's outputs by {gap:.2g}.{beside}"
            raise Broken(declared.DOCUMENTS_MIX.seen(f"`{next(iter(values))}`", evidence, [defined_at(subject.module)]))
    if all(gap is None for gap in gaps):
        raise NotRun("it takes no packed documents")


def with_an_empty_mask(subject, case):
    return case.with_masks(
        {each: torch.zeros(case.inputs[each].shape[:2], dtype=torch.bool) for each in subject.padded}
    )


def leak(subject, row):
    """Between a document of two positions and the one that follows it."""
    gaps = [moved(subject, row, *both) for both in itertools.permutations([slice(None, 2), slice(2, None)])]
    return None if None in gaps else max(gaps)


@clause(
    "declared.packed-equals-alone",
    source="the module's own names",
    why="A mask or a cache may switch off the code that finds the documents, and nothing raises.",
    met_in="masks.py:merge_masks",
    kinds=ANY,
    slow=True,
)
def test_a_document_whose_positions_restart_equals_itself_alone(subject, case):
    """Where positions that restart keep documents apart, the second gives what it gives alone."""
    row = case.unmasked().rows([0]) if subject.options else case
    if not (subject.options and (restart := declared.restarting(subject, 2, row.x.shape[1]))):
        raise NotRun("it takes no positions")
    uncached = dict.fromkeys(declared.flags(subject, declared.CACHE), False)
    packed = subject.given(**restart, **uncached)
    if (gap := leak(packed, row)) is None or gap > COARSE:
        raise NotRun("its positions do not mark documents")
    with torch.no_grad():
        alone = subject(on_itself(subject, row.with_inputs(x=row.x[:, 2:].clone())))
        gap = difference(packed(on_itself(subject, row.map_inputs(torch.clone)))[:, 2:], alone)
    if gap > COARSE:
        raise NotRun("it counts positions from another start")
    lost = {
        "with a mask": leak(packed, with_an_empty_mask(subject, row)),
        "with a cache": leak(subject.given(**restart), row),
    }
    if conditions := [what for what, gap in lost.items() if gap and gap > COARSE]:
        raise Undecided(declared.PACKS_ONLY_BARE.seen(" or ".join(conditions), "", [defined_at(subject.module)]))
