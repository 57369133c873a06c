"""What a failing clause means, where no stage has shown a cause."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..analysis import Analysis
from ..calling.calls import runs
from ..core.case import Sizes
from ..core.causes import UNEXPLAINED, Cause, Finding
from ..core.compare import difference
from ..core.subject import Subject
from ..laws import behaviour, gradients
from ..reading.conditions.conditions import CONDITIONAL
from ..reading.leaks import READS_AHEAD
from ..reading.parameters import TRANSIENT, UNREGISTERED
from ..reading.parts.feedforward.convolution import PADDING_CONVOLVED
from ..reading.parts.part import Deviation

FINITE_FILL = Cause(
    "mask.finite-fill",
    "Blocked scores get a finite number, which scores of that size would overcome.",
    "With -1e4 or lower that is unlikely, though -1e9 overflows float16.",
    "`torch.finfo(scores.dtype).min` is safe in every type.",
    "note",
)
EMPTY_ROW = Cause(
    "mask.empty-row",
    "A row in which every key is masked gives NaN.",
    "That does no harm as long as no row is all padding.",
    "To be safe, set such rows' weights to zero.",
    "note",
)
CRASH = Cause(
    "unchecked.crash",
    "The check could not be completed: {something raised}",
    "The module should accept other batch sizes and masks than the first that worked.",
    "Mend the error, or pass `call=` in Python. If no line of yours is named, the fault may be the checker's.",
    "note",
    blocks=True,
)
BACKWARD = Cause(
    "gradient.backward-fails",
    "The backward pass fails.",
    "Every gradient should be computable.",
    "Replace the in-place operation that torch names by its out-of-place form.",
)
SHORTCUT = Cause(
    "attention.self-attention-shortcut",
    "Given one tensor as query, key and value, it takes a shortcut that computes something else.",
    "The result should be that of three equal tensors.",
    "Compare the shortcut's order of Q, K and V with the general path.",
)
UNREPEATABLE = {behaviour.IN_EVAL, behaviour.STATE, behaviour.IN_PLACE, TRANSIENT}
ROWS_MIX = Cause(
    "call.rows-mix",
    "A row's output depends on the other rows of the batch, or on its place among them.",
    "A sentence should give the same output alone as in any batch.",
    "Look outside the layers for a reshape, a sum or a softmax over the batch axis.",
)
PADDING_COUNTS = Cause(
    "model.padding-counts",
    "The layers mask the padding, yet more of it changes the prediction.",
    "Padding should change nothing.",
    "Leave padded positions out of pooling, and count positions from the start of the sentence.",
)
INPUT_UNREAD = Cause(
    "model.input-unread",
    "One of the model's inputs does not reach its output.",
    "The prediction should depend on both source and target.",
    "Embed each input, and pass the decoder's result to the head.",
    explains=("unchecked.unreadable",),
)
TOKENS_COMPETE = Cause(
    "experts.tokens-compete",
    "What the routed experts give a token depends on the other tokens, as when a full expert drops some.",
    "Each token's experts should follow from that token alone.",
    "Leave any limit on an expert's capacity to training, and route along the expert axis only.",
    explains=("unchecked.other-design", CONDITIONAL.id, READS_AHEAD.id),
)
# Clauses of behaviour, which no fault of mere arithmetic can break.
OF_BEHAVIOUR = {
    "experts.tokens-are-independent": TOKENS_COMPETE,
    "call.rows-are-independent": ROWS_MIX,
    "model.predictions-ignore-later-words": READS_AHEAD,
    "mask.the-future-is-invisible": READS_AHEAD,
    "model.extra-padding-changes-nothing": PADDING_COUNTS,
}
# What a failing law means by itself, where nothing was read.
OF_A_LAW = {
    **OF_BEHAVIOUR,
    "call.eval-is-deterministic": behaviour.UNREPEATABLE,
    "call.inputs-are-left-alone": behaviour.IN_PLACE,
    "parameters.all-are-registered": UNREGISTERED,
    "gradient.is-the-slope-of-the-output": gradients.DETACHED,
    "model.reads-source-and-target": INPUT_UNREAD,
}
NOTES = {cause.id: cause for cause in (FINITE_FILL, EMPTY_ROW)}
OF_PADDED_LAYERS = "mask.padding-is-invisible", "mask.padding-equals-absence"
GRADIENTS = {"gradient.is-the-slope-of-the-output", "parameters.all-are-trained", "torch.same-gradients"}


def explain_laws(failed: Mapping[str, str]) -> Iterator[Finding]:
    """The first failure alone, since a call that does not repeat breaks the other laws too."""
    for id in sorted(failed, key=lambda id: id != "call.eval-is-deterministic")[:1]:
        cause = OF_A_LAW.get(id, UNEXPLAINED)
        detail = f"The clause {id} fails" if cause is UNEXPLAINED else ""
        yield replace(cause.seen(detail, f"Observed: {failed[id]}."), clause=id)


def explain_failures(analysis: Analysis, failed: Mapping[str, str], named: list[Finding]) -> Iterator[Finding]:
    """`failed` holds each failing clause's message, and `named` what the clauses have found themselves."""
    found = [finding for finding in (*analysis.findings, *named) if finding.severity == "fault"]
    more: list[Finding] = []
    if GRADIENTS & failed.keys():
        more += gradients.detached(analysis.reading.whole, analysis.borrowed.frozen)
        if not any(finding.cause in UNREPEATABLE for finding in found):
            more += gradients.wrong_backward(analysis.reading.whole)
    if backward := next((message for message in failed.values() if message.startswith("the backward pass")), None):
        more.append(BACKWARD.seen("", f"Observed: {backward[:300]}"))
    # This clause compares the module with itself, so no fault of arithmetic can account for it.
    shortcut = failed.get("attention.self-attention-is-no-special-case")
    if shortcut and not any(finding.cause in UNREPEATABLE for finding in found):
        more.append(SHORTCUT.seen("", f"Observed: {shortcut}."))
    if not found and (leak := next((failed[id] for id in OF_PADDED_LAYERS if id in failed), None)):
        deviation = Deviation(PADDING_CONVOLVED, evidence=f"Observed: {leak}.")
        more += [part.finding(deviation, "") for part in analysis.reading.convolutions]
    if all(finding.cause.local or finding.cause in (READS_AHEAD, CONDITIONAL) for finding in found + more):
        broken = [cause.seen("", f"Observed: {failed[id]}.") for id, cause in OF_BEHAVIOUR.items() if id in failed]
        more += broken[:1]
    if failed and not (found or more):
        id = "model.reads-source-and-target"
        id, cause = (id, INPUT_UNREAD) if id in failed else (next(iter(failed)), UNEXPLAINED)
        more.append(cause.seen(f"The clause {id} fails", f"Observed: {failed[id]}."))
    yield from more


def with_smallest_failure(finding: Finding, layers: Subject | None) -> Finding:
    if finding.cause is not UNEXPLAINED or not (layers and layers.design):
        return finding
    return replace(finding, evidence=f"{finding.evidence} {_smallest_failure(layers)}".strip())


def _smallest_failure(subject: Subject) -> str:
    keys = range(1, 4) if "memory" in subject.widths else [1]
    for sizes in sorted(itertools.product(range(1, 4), range(1, 4), keys), key=sum):
        case = subject.case(0, Sizes(*sizes), masked=False)
        if runs(subject, case) and (gap := difference(subject(case), subject.formula(case))) > subject.tolerance:
            shapes = " and ".join(str(list(x.shape)) for x in case.inputs.values())
            return f"The smallest failing input is random normal, of shape {shapes}, where it is off by {gap:.2g}."
    return ""
