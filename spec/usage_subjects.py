"""`impl`'s caches, loops and losses as subjects, found the way that `check` finds a stranger's."""

import functools

from transformer_spec import impl
from transformer_spec.calling.channel import BLOCKED, Channel
from transformer_spec.calling.convention import Convention
from transformer_spec.calling.hints import Hints
from transformer_spec.calling.search import signature_of
from transformer_spec.core.subject import Subject
from transformer_spec.impl import modern
from transformer_spec.impl.dictionary import PAD
from transformer_spec.impl.modern.sampling import beam_search, sample
from transformer_spec.laws.precision import own_precision
from transformer_spec.laws.usage.examine import examine_usage
from transformer_spec.tracing.borrow import borrow

WORDS = 31


class LabelledTranslator(impl.Translator):
    def forward(self, src, tgt, labels=None, loss_mask=None):
        logits = super().forward(src, tgt)
        if labels is None:
            return logits
        counted = labels if loss_mask is None else labels.masked_fill(loss_mask == 0, PAD)
        return impl.translation_loss(lambda *_: logits[:, :-1], src, counted)


def examined(model, convention, hints, seed):
    with borrow(model) as borrowed:
        borrowed.randomise(seed)
        usage, _ = examine_usage(borrowed, convention, hints)
        precision = own_precision(borrowed, convention, None, convention.sizes.length)
    return Subject(model, "model", convention, dict(convention.widths), usage=usage, own_dtype=lambda: precision)


@functools.cache
def translator(shape, sizes, seed):
    model = LabelledTranslator(WORDS, WORDS, shape.width, shape.heads, shape.depth, shape.hidden)
    streams, widths = {"src": "memory", "tgt": "x"}, {"x": WORDS, "memory": WORDS}
    convention = Convention(model, signature_of(model), streams, widths, (*widths,), pad_ids={"memory": PAD})
    return examined(model, convention, Hints(pad_id=PAD, generate=impl.greedy_decode), seed)


@functools.cache
def decoder(shape, sizes, seed, generate=None):
    heads = {"heads": 2 * shape.heads, "key_heads": shape.heads, "head_width": 2 * shape.head_width}
    config = modern.Config(vocab_size=WORDS, width=shape.width, depth=shape.depth, hidden=14, window=12, **heads)
    model = modern.Decoder(config)
    arguments = {"ids": "x", "key_padding_mask": Channel("self", "b k", BLOCKED, padding=True)}
    convention = Convention(model, signature_of(model), arguments, {"x": WORDS}, ("x",))
    return examined(model, convention, Hints(generate=generate), seed)


SUBJECTS = {
    "translator-in-use": translator,
    "modern-in-use": decoder,
    "modern-sampled": functools.partial(decoder, generate=sample),
    "modern-beams": functools.partial(decoder, generate=beam_search),
}
