"""A fault is a failed clause. Where the reading suspects one that no clause has shown, look where it points."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from ..analysis import Analysis
from ..calling.hints import stated_pad_ids
from ..core.case import Case, Condition
from ..core.causes import UNCONFIRMED, Finding
from ..core.clause import Need
from ..core.formula import Attention
from ..core.subject import Subject
from ..laws import behaviour
from ..reading import parameters
from ..reading.conditions.conditions import applied
from ..reading.crashes import RAISES
from ..reading.masks.causality import is_due_to_be_causal
from ..reading.masks.read import Masks
from ..reading.observations import stated_heads
from ..reading.parts.attention.mask import INVERTED
from ..reading.subject import layers_subject, module_subject, widened
from ..reading.wiring.formula import slots_of
from ..tracing.graph import parameters_of
from ..tracing.steady import Steady
from .subjects import Subjects

ROUNDING = 1e-4  # what a float32 table may do to a long input
Trial = tuple[Subject, Sequence[str]]  # with the ids of the clauses to run on it
OF_THE_FUTURE = "mask.the-future-is-invisible", "model.predictions-ignore-later-words"
OF_USAGE = "cache", "generation", "sampling", "loss"  # these clauses say nothing about a full pass
LARGE = 3e3  # scores
OF_PADDING = "mask.padding-is-invisible", "model.extra-padding-changes-nothing"
OF_THE_FORMULA = "layer.formula", "positions.formula", "positions.follow-the-word", "window.hides-what-lies-beyond"
# For causes that a sound module's clauses cannot show, the stricter clause that does.
STRICTER = {
    "parameters.unused": "parameters.each-moves-the-output",
    "groups.key-heads-unused": "parameters.each-moves-the-output",
    "router.constant-weights": "parameters.each-moves-the-output",
    "softmax.cancels-parameter": "parameters.each-moves-the-output",
    "parameters.shared": "parameters.each-has-one-role",
    "wiring.norm-repeated": "parameters.each-has-one-role",
    "wiring.memory-unread": "call.reads-every-input",
    "call.changes-its-input": "call.inputs-are-left-alone",
    "softmax.overflows": "attention.takes-large-scores",
    "scores.bias-favours-far-keys": "attention.distance-is-no-gain",
    "scores.bias-not-by-distance": "attention.tells-where-a-key-stands",
    "unexplained": "layer.input-passes-a-silent-attention",
    "mask.window-joins-edges": "window.keeps-opposite-edges-apart",
    "layout.not-put-back": "window.is-mutual",
    "rotary.axis": "rotary.turns-with-the-position",
}
UNDER_ANY_CALL = {parameters.UNREGISTERED, parameters.TRANSIENT, behaviour.IN_EVAL, RAISES}


def trials(analysis: Analysis, subjects: Subjects, faults: list[Finding]) -> Iterator[Trial]:
    """The module as its names declare it, under each condition in which a fault was seen, and held to more."""
    assert analysis.masks
    whole = subjects.model or module_subject(analysis.borrowed, analysis.masks.convention)
    doubted = [replace(each, offers=each.offers | {Need.DOUBT}) for each in (subjects.layers, whole) if each]
    declared = [_as_declared(analysis, analysis.masks, each, each is not doubted[-1]) for each in doubted]
    if any(each.id.startswith(("mask.", "attention.")) or each.cause is RAISES for each in faults):
        for subject in declared:
            yield subject, ("call.runs", "layer.formula", *OF_THE_FUTURE)
            sides = (
                ("inner",) if "inner" in analysis.masks.sides else subject.sides
            )  # a causal mask hides the end anyway
            yield replace(subject, sides=sides), ["mask.padding-is-invisible"]
    for condition in dict.fromkeys(each.condition for each in faults if each.condition):
        for subject in *declared, *subjects.encodings:
            laws = "call.runs", "call.rows-are-independent", *OF_THE_FORMULA, *OF_THE_FUTURE
            yield _under(analysis, condition, subject), laws
            yield _under(analysis, condition, replace(subject, padded=(), paired=())), laws
    for fault in (each for each in faults if each.id in STRICTER):
        yield from ((_suspected(analysis, fault, subject), [STRICTER[fault.id]]) for subject in doubted)
    ids = {each.id for each in faults}
    if subjects.layers and "attention.head-count" in ids:
        yield _with_stated_heads(analysis, subjects.layers), ["layer.formula"]
    if subjects.model and "mask.pad-id" in ids:
        yield _with_stated_pad_id(analysis, analysis.masks, subjects.model), OF_PADDING
    if "positions.input-scale" in ids:  # as if the words had been scaled by the root of the width
        yield from (
            (_louder(each, each.widths["x"] ** 0.5), ["positions.are-added-to-the-input"])
            for each in subjects.encodings
        )
    if "call.state-kept" in ids:
        yield from ((each, ["call.leaves-nothing-behind"]) for each in declared)
    if "mask.weak-fill" in ids:
        for subject in declared:
            yield from with_large_scores(subject)


def with_large_scores(subject: Subject) -> Iterator[Trial]:
    """Of the size that training may reach."""
    with subject.loaded({role: weight * LARGE for role, weight in subject.weights().items() if ".q." in role}):
        yield _louder(subject, LARGE**0.5) if subject.kind == "mask" else subject, (*OF_PADDING, *OF_THE_FUTURE)
        yield subject, ["layer.formula"]


def _louder(subject: Subject, by: float) -> Subject:
    return replace(subject, call=lambda case: subject.call(case.map_inputs(lambda x: x * by)))


def _with_stated_heads(analysis: Analysis, subject: Subject) -> Subject:
    wiring = analysis.reading.wiring
    if not (wiring and subject.design):
        return subject
    stated: dict[str, list[int]] = {
        wiring.roles[each]: stated_heads(analysis.borrowed, each, analysis.hints.heads) for each in wiring.attentions
    }
    stages = (
        replace(stage, form=replace(stage.form, heads=stated[stage.name][0]))
        if isinstance(stage.form, Attention) and stated.get(stage.name)
        else stage
        for stage in subject.design.stages
    )
    return replace(subject, design=replace(subject.design, stages=tuple(stages)))


def _with_stated_pad_id(analysis: Analysis, masks: Masks, subject: Subject) -> Subject:
    pad_id = stated_pad_ids(analysis.borrowed.module, analysis.hints)[0]
    convention = replace(masks.convention, pad_ids=dict.fromkeys(masks.convention.pad_ids, pad_id))
    return replace(subject, call=widened(convention), pad_id=pad_id)


def _as_declared(analysis: Analysis, masks: Masks, subject: Subject, is_layers: bool) -> Subject:
    """An argument that is named as a mask is passed as one, and a model that predicts next words is causal."""
    subject = replace(subject, causal=subject.causal or is_due_to_be_causal(analysis.borrowed, analysis.reading, masks))
    if not (is_layers and masks.declared):
        return subject
    channels, convention = masks.declared.values(), masks.convention.given(masks.declared)
    if any(
        each.cause is INVERTED for each in analysis.findings
    ):  # another argument may stand in for the one it inverts
        others = {
            name: replace(each, padding=False) for name, each in convention.channels.items() if each.site == "cross"
        }
        convention = convention.given({**others, **masks.declared})
    padded = masks.padded | {each.site for each in channels if each.padding}
    paired = masks.paired | {each.site for each in channels if each.pairs}
    named = replace(masks, convention=convention, padded=padded, paired=paired)
    fresh = layers_subject(analysis.borrowed, analysis.reading, named)
    return replace(subject, call=fresh.call, padded=fresh.padded, paired=fresh.paired)


def _under(analysis: Analysis, condition: Condition, subject: Subject) -> Subject:
    def call(case: Case) -> Tensor:
        with applied(condition, analysis.borrowed), Steady():
            return subject.call(case).detach()

    sides, tolerance = condition.sides or subject.sides, max(subject.tolerance, ROUNDING)
    return replace(subject, call=call, sizes=condition.sizes, sides=sides, tolerance=tolerance)


def _suspected(analysis: Analysis, fault: Finding, subject: Subject) -> Subject:
    """Only the parameters that the fault is about must move the output."""
    borrowed, wiring = analysis.borrowed, analysis.reading.wiring
    parts = [part for part in wiring.parts if wiring.roles[part] in fault.stages] if wiring else []
    weights = [each for part in parts for node in part.cut.nodes for each in node.parents if each.weighty]
    owners = {place.path for place in fault.places} if fault.cause is parameters.UNUSED else set()
    suspects = {id(node.parameter) for each in weights for node in parameters_of(each)}
    suspects |= {id(each) for each in borrowed.parameters if borrowed.paths[id(each)].rpartition(".")[0] in owners}
    exempt = (*borrowed.frozen, *(each for each in borrowed.parameters if id(each) not in suspects))
    reaches = [part.found.fields.get("built_in") for part in parts]
    plane = next((reach.plane for reach in reaches if reach), ())
    return replace(subject, exempt=exempt, slots=slots_of(wiring) if wiring else {}, plane=plane)


def confirmed(finding: Finding, failed: Sequence[str], is_known: bool) -> Finding:
    """A fault with the clause that shows it, or else a doubt. A guessed call carries no blame."""
    if finding.severity != "fault":
        return finding
    topic = finding.id.partition(".")[0]
    failed = [id for id in failed if topic in OF_USAGE or finding.clause or id.partition(".")[0] not in OF_USAGE]
    if not (failed and (is_known or finding.cause in UNDER_ANY_CALL)):
        doubt = UNCONFIRMED.seen(f"{finding.id}: {finding.summary}", finding.evidence, finding.places)
        return replace(doubt, suspects=finding.id)
    nearest = min(
        failed, key=lambda id: (id != STRICTER.get(finding.id), not id.startswith(topic), "formula" not in id)
    )
    return replace(finding, clause=finding.clause or nearest)
