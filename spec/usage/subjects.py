"""`impl`'s models with their caches, loops and losses, called the way that `check` calls a stranger's."""

from contextlib import contextmanager

from transformer_spec import impl
from transformer_spec.calling.channel import BLOCKED, Channel
from transformer_spec.calling.convention import Convention
from transformer_spec.calling.hints import Hints
from transformer_spec.calling.search import signature_of
from transformer_spec.impl import modern
from transformer_spec.impl.dictionary import PAD
from transformer_spec.impl.modern.sampling import beam_search, sample
from transformer_spec.laws.usage.prepare import passes_of
from transformer_spec.spec.doubles import seeded
from transformer_spec.spec.examples import USUAL
from transformer_spec.tracing.borrow import borrow

WORDS = 31
LOOPS = {"translator": impl.greedy_decode, "modern": None, "modern-sampled": sample, "modern-beams": beam_search}


class LabelledTranslator(impl.Translator):
    def forward(self, src, tgt, labels=None, loss_mask=None):
        logits = super().forward(src, tgt)
        if labels is None:
            return logits
        counted = labels if loss_mask is None else labels.masked_fill(loss_mask == 0, PAD)
        return impl.translation_loss(lambda *_: logits[:, :-1], src, counted)


def translator(shape):
    model = LabelledTranslator(WORDS, WORDS, shape.width, shape.heads, shape.depth, shape.hidden)
    streams, widths = {"src": "memory", "tgt": "x"}, {"x": WORDS, "memory": WORDS}
    return Convention(model, signature_of(model), streams, widths, (*widths,), pad_ids={"memory": PAD})


def decoder(shape):
    heads = {"heads": 2 * shape.heads, "key_heads": shape.heads, "head_width": 2 * shape.head_width}
    config = modern.Config(vocab_size=WORDS, width=shape.width, depth=shape.depth, hidden=14, window=12, **heads)
    model = modern.Decoder(config)
    arguments = {"ids": "x", "key_padding_mask": Channel("self", "b k", BLOCKED, padding=True)}
    return Convention(model, signature_of(model), arguments, {"x": WORDS}, ("x",))


@contextmanager
def borrowed_as(name):
    """The model's full passes, and the hints that go with it."""
    is_translator = name == "translator"
    with seeded():
        convention = (translator if is_translator else decoder)(USUAL.shape)
    hints = Hints(pad_id=PAD if is_translator else None, generate=LOOPS[name])
    with borrow(convention.function) as borrowed:
        borrowed.randomise(USUAL.seed)
        yield passes_of(borrowed, convention, hints), hints
