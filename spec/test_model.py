"""The whole model, from token ids: what two memorised sentences cannot show."""

import torch
import torch.nn.functional as F

from transformer_spec.core.case import future
from transformer_spec.core.clause import MODEL, Need, clause


def source_of(case):
    return "memory" if "memory" in case.inputs else "x"


@clause(
    "model.word-order-matters",
    source="tutorial §1.4, §2.2",
    why="A model that is blind to order still memorises a small corpus.",
    formula="input[p] = embedding(word[p]) + PE(p)",
    met_in="transformer.py:Transformer.forward",
    kinds=MODEL,
    claims=[89, 114],
    slow=True,
)
def test_swapping_two_words_changes_the_prediction(subject, case):
    """Swapping the first two words of the source, or of the target, changes what is predicted after them."""
    case = unpadded(subject, case)
    output = subject(case)
    for stream in case.inputs.keys() - subject.vectors:
        ids = case.inputs[stream]
        swapped = subject(case.with_inputs(**{stream: torch.cat([ids[:, :2].flip(1), ids[:, 2:]], 1)}))
        after = slice(2, None) if Need.EACH_POSITION in subject.offers else slice(None)
        subject.assert_differs(swapped[:, after], output[:, after])


def unpadded(subject, case):
    return subject.case(case.seed, case.sizes, masked=False)


@clause(
    "model.reads-source-and-target",
    source="tutorial §2.2",
    why="A decoder that ignores its source is still a fluent language model, and its loss still falls.",
    formula="logits = head(decoder(target, encoder(source)))",
    met_in="transformer.py:Transformer.forward",
    kinds=MODEL,
    claims=[63, 116],
    slow=True,
)
def test_every_input_reaches_the_output(subject, case):
    """Other source words give another prediction, and so do other target words."""
    case, other = unpadded(subject, case), subject.case(case.seed + 1, case.sizes, masked=False)
    for stream, ids in other.inputs.items():
        subject.assert_differs(subject(case.with_inputs(**{stream: ids})), subject(case))


@clause(
    "model.extra-padding-changes-nothing",
    source="tutorial §3.1",
    why="Every attention that reads the source needs its padding mask, and cross-attention is often forgotten.",
    formula="model(source + pads, target) = model(source, target)",
    met_in="transformer.py:Transformer.forward",
    kinds=MODEL,
    needs=[Need.PADDING, Need.ANY_LENGTH],
    claims=[148],
)
def test_a_source_may_be_padded_to_any_length(subject, case):
    """More padding after the source leaves the prediction as it was."""
    case = case.with_masks(case.padding)
    stream, output = source_of(case), subject(case)
    longer = case.with_inputs(**{stream: F.pad(case.inputs[stream], (0, 2), value=subject.pad_id or 0)})
    longer = longer.with_masks(case.padding | {stream: F.pad(case.padding[stream], (0, 2), value=True)})
    subject.assert_same(subject(longer)[:, : output.shape[1]], output)


@clause(
    "model.predictions-ignore-later-words",
    source="Vaswani et al. §3.1",
    why="One leak anywhere in the model gives each position its own label during training.",
    formula="logits[t] = f(words[0..t])",
    met_in="translator.py:Translator.decode",
    kinds=MODEL,
    needs=[Need.EACH_POSITION, Need.CAUSAL],
)
def test_a_model_that_predicts_everywhere_cannot_read_ahead(subject, case):
    """Where a model predicts at every position, no prediction depends on a later word."""
    case, length = unpadded(subject, case), case.sizes.length
    if not subject.causal:
        case = case.with_masks(pairs={"self": future(length, length).to(subject.device)})
    output, other = subject(case), subject.case(case.seed + 1, case.sizes, masked=False).x
    for start in {1, length - 1} - {0}:
        changed = case.with_inputs(x=torch.cat([case.x[:, :start], other[:, start:]], 1))
        subject.assert_same(subject(changed)[:, :start], output[:, :start])
