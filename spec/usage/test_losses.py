"""A loss is the mean cross-entropy of the module's own logits: on few labels and many, masked, and in its gradient."""

from functools import partial

import torch

from transformer_spec.calling.hints import stated_pad_ids
from transformer_spec.calling.names import LOSS_MASK
from transformer_spec.core.clause import Broken, Need, NotRun, clause
from transformer_spec.core.gradients import gradients_of
from transformer_spec.laws.usage import loss_causes as causes
from transformer_spec.laws.usage.generation import log_probabilities
from transformer_spec.laws.usage.loss_reading import first_fit, measured_fault, paired, pairing_slip, terms_of
from transformer_spec.laws.usage.passes import NotOffered, by_position, same
from transformer_spec.tracing.ops import REFUSALS, Widen

law = partial(clause, source="the module's own full pass", needs=[Need.LOSS], met_in="translator.py:translation_loss")
TOKENS, LENGTH = 1100, 139  # past a chunk of 1,024 tokens or of 128 positions, and no multiple of either
MOST_LOGITS = 20_000_000


@law(
    "loss.is-next-token-cross-entropy",
    why="A loss that is shifted twice, or taken from probabilities, still falls during training.",
    formula="mean(-log softmax(logits[t])[x[t + 1]])",
)
def test_the_loss_is_the_cross_entropy_of_the_next_token(scored):
    """The loss is the cross-entropy of each position's logits against the next token, shifted once, inside or by
    the caller.

    Over several draws of labels it must be a line in that cross-entropy. Smoothing and sums change only the slope, and
    an auxiliary term the intercept.
    """
    loss, (sentence, draws) = scored.loss, scored.sample
    values = torch.stack([loss(sentence, labels) for labels in draws])
    if not (fit := first_fit(values, scored.logits, draws)):
        raise Broken(measured_fault(loss, sentence, log_probabilities(scored.logits), draws[0]))
    reading, slip = fit
    if slip := slip or pairing_slip(loss, sentence, reading, draws[0]):
        raise Broken(loss.fault(slip[0], f"Confirmed: that formula reproduces the loss, {values[0]:.4f}.", slip[1]))
    loss.passes.note(str(reading), *loss.arguments)


@law(
    "loss.ignored-labels-do-not-count",
    why="Otherwise the loss, and so the step size, depends on how much of a batch is padding.",
)
def test_ignored_labels_are_in_neither_sum_nor_count(scored):
    """An ignored label is in neither the loss's sum nor its count."""
    loss, (sentence, draws) = scored.loss, scored.sample
    if not loss.argument:
        raise NotOffered("it takes no labels")
    hidden = torch.arange(sentence.sizes.length) >= sentence.sizes.length - torch.arange(len(sentence.x))[:, None] % 3
    hidden[0, 1] = True  # as in a prompt
    for id in -100, -1, *stated_pad_ids(loss.passes.borrowed.module, scored.hints)[:2], 0:
        marked = [labels.masked_fill(hidden, id) for labels in draws[:2]]
        try:
            values = torch.stack([loss(sentence, labels) for labels in marked])
        except REFUSALS:
            continue
        if said := how_it_ignores(loss, scored.reading, values, marked, id):
            loss.passes.note(said)
            return
    raise NotRun("it ignores none of the labels -100, -1, 0 and the padding id")


def how_it_ignores(loss, reading, values, draws, id):
    """Empty if the id is a label like any other."""
    is_exact = reading.is_plain or reading.is_smoothed
    spread = (1 - reading.slope) * (not reading.is_plain) * -reading.scores.mean(-1)
    kept = paired(reading.scores, draws[0] != id, reading.shift)[1]
    is_sum = reading.is_plain and reading.slope > 1 + 1e-6

    def by(formula, lowest=0):
        terms = [reading.slope * terms_of(reading.scores, each.clamp(min=lowest), reading.shift) for each in draws]
        return torch.stack([formula(each + paired(spread, spread, reading.shift)[0]) for each in terms])

    def fits(formula):
        return same(values, formula) if is_exact else same(values.diff(), formula.diff())

    expected = by(lambda terms: terms[kept].sum() / (reading.scored if is_sum else kept.sum()))
    if fits(by(lambda terms: ((terms * kept).sum(1) / kept.sum(1)).mean())):
        return f"label {id} is ignored, and each row weighs the same"
    if fits(expected):
        return f"label {id} is ignored"
    width = reading.scores.shape[-1]
    if id >= -width and fits(by(torch.mean, -width)):
        return ""
    unshifted = int((draws[0] != id).sum())
    slips = [
        (
            by(lambda terms: terms[kept].sum() / reading.scored),
            causes.COUNT,
            "a count that includes the ignored labels",
        ),
        (by(lambda terms: terms[kept].sum() / unshifted), causes.COUNT, "a count of the labels before the shift"),
        (by(torch.mean), causes.IGNORED, "are scored as token 0"),
    ]
    cause, detail = next((slip for formula, *slip in slips if fits(formula)), (causes.IGNORED, ""))
    if not (detail or is_exact):
        raise NotRun("its further terms hide how it ignores labels")
    evidence = f"Observed: with {int((~kept).sum())} of {kept.numel()} labels set to {id}, it is {values[0]:.4f}"
    raise Broken(loss.fault(cause, f"{evidence}, and the others alone give {expected[0]:.4f}.", detail))


@law(
    "loss.every-label-weighs-the-same",
    why="A loss that is taken in chunks to save memory is right on a short test, and favours the last chunk.",
)
def test_the_loss_is_the_mean_over_many_labels_too(scored):
    """On more than a thousand labels, the loss is still their mean cross-entropy."""
    loss, reading = scored.loss, scored.reading
    passes, words = loss.passes, reading.scores.shape[-1]
    if not (loss.argument and reading.is_plain and abs(reading.slope - 1) < 1e-6):
        raise NotOffered("it is no plain mean over labels that it is given")
    if passes.batch == 1 or TOKENS * words > MOST_LOGITS or not passes.affords(TOKENS):
        raise NotRun("the module is too large, or takes one row")
    lengths = min(passes.context or LENGTH, LENGTH), passes.whole.sizes.length
    length = next(length for length in lengths if passes.runs(passes.case(length)))
    sentences, others = (passes.case(length, seed, (TOKENS // length + 1) | 1) for seed in (0, 1))
    labels = others.x % words
    value = loss(sentences, labels)
    mean = terms_of(log_probabilities(passes.full(sentences)), labels, reading.shift).mean()
    if same(value, mean):
        return
    if not same(value, loss(sentences, labels)):
        raise NotRun("on so long an input, two calls differ anyway")
    evidence = f"Observed on {list(labels.shape)} labels: it is {value:.5f}, and their mean is {mean:.5f}."
    raise Broken(loss.fault(causes.CHUNKS, evidence))


@law("loss.mask-hides-labels", why="Otherwise a chat model is trained on its prompts too.")
def test_labels_under_the_loss_mask_do_not_count(scored):
    """Where a `loss_mask` is 0, other labels give the same loss."""
    loss = scored.loss
    if not ((name := next(filter(LOSS_MASK, loss.convention.parameters), None)) and loss.argument):
        raise NotOffered("it takes no mask for its loss")
    sentence, (labels, others, _) = scored.sample
    place = torch.arange(sentence.sizes.length).expand_as(labels)
    changed = torch.where(place == 1, others, labels)  # inside the masked stretch, whether or not the mask is shifted
    one, other = (loss(sentence, each, {name: (place > 2).long()}) for each in (labels, changed))
    if not same(other, one):
        evidence = f"Observed: other labels where it is 0 move the loss from {one:.4f} to {other:.4f}."
        raise Broken(loss.fault(causes.MASK_IGNORED, evidence, f"`{name}`"))
    loss.passes.note("", name)


@law(
    "loss.has-its-gradient",
    why="A detached loss has the right value and trains the head alone. A constant auxiliary term trains nothing.",
)
def test_the_loss_has_the_gradient_of_its_formula(scored):
    """The loss has the gradient of its cross-entropy, and any further term adds a gradient of its own."""
    loss, reading, (sentence, (labels, *_)) = scored.loss, scored.reading, scored.sample
    own = gradient(loss, loss(sentence, labels, gradients=True))
    loss.passes.borrowed.reset()
    with Widen():
        scores = log_probabilities(by_position(loss.passes.whole(sentence), sentence))
    due = gradient(loss, reading.slope * terms_of(scores, labels, reading.shift).mean())
    gap = float((own - due).norm() / due.norm())
    if reading.is_plain and not same(own, due):
        raise Broken(
            loss.fault(causes.DETACHED, f"Observed: it is off by {gap:.2g} of the cross-entropy's own gradient.")
        )
    if not reading.is_plain and gap <= 1e-9:
        evidence = f"Observed: it adds {reading.intercept:.4g} to the cross-entropy, and nothing to any gradient."
        raise Broken(loss.fault(causes.CONSTANT, evidence))


def gradient(loss, value):
    weights = loss.passes.borrowed.parameters
    with Widen():
        found = gradients_of(value, weights, torch.ones_like(value)) if value.requires_grad else [None] * len(weights)
    parts = (torch.zeros_like(weight) if each is None else each for weight, each in zip(weights, found, strict=True))
    return torch.cat([each.to_dense().flatten() for each in parts])
