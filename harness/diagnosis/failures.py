"""What a failing clause means, where no stage has shown a cause."""

import itertools
from collections.abc import Iterator, Mapping

from ..calling.calls import runs
from ..core.case import Sizes
from ..core.causes import UNEXPLAINED, Cause, Finding
from ..core.compare import difference
from ..core.subject import Subject
from . import behaviour
from .examination import Examination
from .parameters import TRANSIENT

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
    "The check could not be completed: {}",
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
BY_CLAUSE = {
    "call.rows-are-independent": Cause(
        "call.rows-mix",
        "A row's output depends on the other rows of the batch, or on its place among them.",
        "A sentence should give the same output alone as in any batch.",
        "Look outside the layers for a reshape, a sum or a softmax over the batch axis.",
    ),
    "model.extra-padding-changes-nothing": Cause(
        "model.padding-counts",
        "The layers mask the padding, yet more of it changes the prediction.",
        "Padding should change nothing.",
        "Leave padded positions out of pooling, and count positions from the start of the sentence.",
    ),
    "model.reads-source-and-target": Cause(
        "model.input-unread",
        "One of the model's inputs does not reach its output.",
        "The prediction should depend on both source and target.",
        "Embed each input, and pass the decoder's result to the head.",
        explains=("unchecked.unreadable",),
    ),
}
NOTES = {cause.id: cause for cause in (FINITE_FILL, EMPTY_ROW)}
GRADIENTS = {"gradient.is-the-slope-of-the-output", "parameters.all-are-trained", "torch.same-gradients"}


def explain_failures(examination: Examination, failed: Mapping[str, str]) -> Iterator[Finding]:
    """`failed` holds each failing clause's message."""
    found = [finding for finding in examination.findings if finding.severity == "fault"]
    more: list[Finding] = []
    if GRADIENTS & failed.keys():
        more += behaviour.detached(examination.reading.whole, examination.borrowed.frozen)
    if backward := next((message for message in failed.values() if message.startswith("the backward pass")), None):
        more.append(BACKWARD.seen("", f"Observed: {backward[:300]}"))
    # This clause compares the module with itself, so no fault of arithmetic can account for it.
    shortcut = failed.get("attention.self-attention-is-no-special-case")
    if shortcut and not any(finding.cause in UNREPEATABLE for finding in found):
        more.append(SHORTCUT.seen("", f"Observed: {shortcut}."))
    if failed and not (found or more):
        id = next((id for id in BY_CLAUSE if id in failed), next(iter(failed)))
        more.append(BY_CLAUSE.get(id, UNEXPLAINED).seen(f"The clause {id} fails", f"Observed: {failed[id]}."))
    for finding in found + more:
        if finding.cause is UNEXPLAINED and examination.body and examination.body.design:
            finding.evidence = f"{finding.evidence} {_smallest_failure(examination.body)}".strip()
            break
    yield from more


def _smallest_failure(subject: Subject) -> str:
    keys = range(1, 4) if "memory" in subject.widths else [1]
    for sizes in sorted(itertools.product(range(1, 4), range(1, 4), keys), key=sum):
        case = subject.case(0, Sizes(*sizes), masked=False)
        if runs(subject, case) and (gap := difference(subject(case), subject.formula(case))) > subject.tolerance:
            shapes = " and ".join(str(list(x.shape)) for x in case.inputs.values())
            return f"The smallest failing input is random normal, of shape {shapes}, where it is off by {gap:.2g}."
    return ""


ROWS_MIX, PADDING_COUNTS, INPUT_UNREAD = BY_CLAUSE.values()
