"""Faults in the translator, its cache, its stopping rule and its loss."""

import functools

import torch
import torch.nn.functional as F

from catalogue.entry import fault
from transformer_spec import impl
from transformer_spec.impl.dictionary import BOS, EOS, PAD
from transformer_spec.impl.inference import evaluating, likeliest


def decode(model, src, tgt, memory, cache, *, offset=None, causal=None, padding=None):
    """`Translator.decode`, with one of its steps replaced by a function of (the right value, the cached length)."""
    start = 0 if cache is None else cache.length(model.decoder.layers[0].self_attn)

    def step(change, right):
        return change(right, start) if change else right

    output = model.decoder(
        model.embed(model.tgt_word_emb, tgt[:, start:], step(offset, start)),
        memory[:0] if start else memory,
        tgt_mask=step(causal, impl.get_upper_triangular(tgt.size(1))[start:]),
        memory_key_padding_mask=step(padding, src == PAD),
        cache=cache,
    )
    return output.transpose(0, 1) @ model.tgt_word_emb.weight.T


@fault("translator.formula")
class TranslatorEmbeddingsUnscaled(impl.Translator):
    """The small embeddings are not multiplied by sqrt(width), so positions drown the words."""

    def embed(self, word_emb, ids, start=0):
        return super().embed(word_emb, ids, start) - (word_emb.embedding_dim**0.5 - 1) * word_emb(ids.T)


@fault("translator.is-built-as-asked")
class TranslatorLayersStartEqual(impl.Translator):
    """The layers of the encoder start as equal copies."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.encoder.layers[1].load_state_dict(self.encoder.layers[0].state_dict())


@fault("translator.never-sees-its-answer")
class TeacherForcingWithoutAMask(impl.Translator):
    """The decoder has no causal mask, so each position reads the word that it should predict."""

    def decode(self, src, tgt, memory, cache=None):
        return decode(self, src, tgt, memory, cache, causal=lambda mask, start: None)


@fault("model.predictions-ignore-later-words")
class TeacherForcingMaskOneLate(impl.Translator):
    """The causal mask starts one diagonal too high, so each position reads the next word."""

    def decode(self, src, tgt, memory, cache=None):
        return decode(self, src, tgt, memory, cache, causal=lambda mask, start: mask.triu(start + 2))


@fault("translator.takes-any-length")
class LongSourceCutSilently(impl.Translator):
    """The source is cut to the 5,000 rows of the usual positional table."""

    def encode(self, src):
        return super().encode(src[:, :5000])


@fault("translator.checks-its-arguments")
class OneTargetForEverySource(impl.Translator):
    """A single target row is broadcast over the batch."""

    def decode(self, src, tgt, memory, cache=None):
        return super().decode(src, tgt.expand(len(src), -1), memory, cache)


@fault("cache.each-step-equals-the-full-pass")
class CacheOffsetMissing(impl.Translator):
    """Every new word is encoded as if it stood at position 0."""

    def decode(self, src, tgt, memory, cache=None):
        return decode(self, src, tgt, memory, cache, offset=lambda offset, start: 0)


@fault("cache.each-step-equals-the-full-pass")
class CacheOffsetDoubled(impl.Translator):
    """The cached length is added to a position that already counts it."""

    def decode(self, src, tgt, memory, cache=None):
        return decode(self, src, tgt, memory, cache, offset=lambda offset, start: offset + start)


@fault("cache.each-step-equals-the-full-pass")
class CacheValuesInReverse(impl.Cache):
    """New keys are appended and new values prepended."""

    def extend(self, attention, k, v):
        new = v.size(2)
        k, v = super().extend(attention, k, v)
        self.seen[attention] = k, v.roll(new, dims=2)
        return self.seen[attention]


@fault("cache.holds-with-a-single-layer")
class CacheOffsetCountsEveryLayer(impl.Translator):
    """The offset is the length of a cache that all layers add to, halved for the usual two layers."""

    def decode(self, src, tgt, memory, cache=None):
        return decode(self, src, tgt, memory, cache, offset=lambda offset, start: start * len(self.decoder.layers) // 2)


@fault("cache.holds-in-chunks")
class CacheMaskAlignedTopLeft(impl.Translator):
    """A later chunk gets the top-left corner of the causal mask, as from `is_causal=True`."""

    def decode(self, src, tgt, memory, cache=None):
        def top_left(mask, start):
            return torch.ones_like(mask).triu(1) if len(mask) > 1 else None

        return decode(self, src, tgt, memory, cache, causal=top_left)


@fault("cache.holds-in-ragged-batches")
class CachePaddingOnTheFirstStepOnly(impl.Translator):
    """The source's padding mask is dropped along with the source once that is cached."""

    def decode(self, src, tgt, memory, cache=None):
        return decode(self, src, tgt, memory, cache, padding=lambda mask, start: None if start else mask)


@fault("cache.projects-each-position-once")
class CacheIgnored(impl.Translator):
    """Every step runs the whole prefix again."""

    def decode(self, src, tgt, memory, cache=None):
        return super().decode(src, tgt, memory)


@fault("cache.one-word-takes-the-short-way", "contract")
class CausalMaskBuiltForEveryWord(impl.Translator):
    """Every step builds the whole triangle, for its last row, which hides nothing."""

    def decode(self, src, tgt, memory, cache=None):
        return decode(self, src, tgt, memory, cache)


@fault("cache.nothing-survives-a-call")
class CachedSourceKeptBetweenCalls(impl.Translator):
    """The encoded source stays on the model, and is used again for any batch of the same shape."""

    def encode(self, src):
        return vars(self).setdefault("memories", {}).setdefault(src.shape, super().encode(src))


def greedy(model, src, max_length, *, ends=None, fill=True, mode=evaluating, extra=0):
    """`greedy_decode`, with one of its steps replaced."""
    if max_length < 1:
        return impl.greedy_decode(model, src, max_length)  # which refuses it
    with mode(model):
        memory, cache = model.encode(src), impl.Cache()
        tgt = torch.full((len(src), 1), BOS)
        while tgt.size(1) < max_length + extra:
            words = likeliest(model.decode(src, tgt, memory, cache)[:, -1])
            tgt = torch.cat([tgt, words.masked_fill((tgt == EOS).any(1) & fill, PAD)[:, None]], dim=1)
            if ends(tgt == EOS) if ends else (tgt == EOS).any(1).all():
                break
    return tgt


stopping = functools.partial(fault, replaces="greedy_decode")


@stopping("decoding.rows-stop-at-their-own-eos")
def first_eos_ends_the_batch(model, src, max_length):
    """Any row's <eos> ends the whole batch."""
    return greedy(model, src, max_length, ends=torch.any)


@stopping("decoding.rows-stop-at-their-own-eos")
def batch_waits_for_a_joint_eos(model, src, max_length):
    """Decoding ends only when all rows emit <eos> at the same step."""
    return greedy(model, src, max_length, ends=lambda eos: eos[:, -1].all())


@stopping("decoding.rows-stop-at-their-own-eos")
def finished_rows_go_on(model, src, max_length):
    """A row keeps getting words after its <eos>."""
    return greedy(model, src, max_length, fill=False)


@stopping("decoding.a-batch-equals-its-rows")
def rows_returned_in_length_order(model, src, max_length):
    """The batch is sorted by length for speed, and never put back in order."""
    return greedy(model, src[(src != PAD).sum(1).argsort(stable=True)], max_length)


@stopping("decoding.stops-at-max-length")
def batch_limit_leaves_out_bos(model, src, max_length):
    """`max_length` does not count <bos>."""
    return greedy(model, src, max_length, extra=1)


@stopping("decoding.stops-at-a-long-max-length")
def batch_limit_capped(model, src, max_length):
    """A built-in limit of 256 silently overrides a longer `max_length`."""
    return greedy(model, src, min(max_length, 256))


@stopping("decoding.runs-in-eval-mode")
def batch_decoded_with_dropout(model, src, max_length):
    """Decoding turns gradients off and leaves dropout on."""
    return greedy(model, src, max_length, mode=lambda model: torch.no_grad())


loss = functools.partial(fault, replaces="translation_loss")


def cross_entropy(logits, labels, label_smoothing, ignore_index=PAD, **options):
    return F.cross_entropy(logits.mT, labels, ignore_index=ignore_index, label_smoothing=label_smoothing, **options)


@loss("loss.labels-are-shifted-once")
def labels_unshifted(model, src, tgt, label_smoothing=0.0):
    """Each position is labelled with its own word, so the model learns to copy."""
    return cross_entropy(model(src, tgt), tgt, label_smoothing)


@loss("loss.labels-are-shifted-once")
def labels_shifted_twice(model, src, tgt, label_smoothing=0.0):
    """Each position is labelled with the word after next."""
    return cross_entropy(model(src, tgt[:, :-2]), tgt[:, 2:], label_smoothing)


@loss("loss.labels-are-shifted-once")
def softmax_before_the_token_loss(model, src, tgt, label_smoothing=0.0):
    """Cross-entropy gets probabilities, and takes a second softmax."""
    return cross_entropy(model(src, tgt[:, :-1]).softmax(-1), tgt[:, 1:], label_smoothing)


@loss("loss.padding-never-counts")
def padding_counted_in_the_loss(model, src, tgt, label_smoothing=0.0):
    """<pad> is a label like any other."""
    return cross_entropy(model(src, tgt[:, :-1]), tgt[:, 1:], label_smoothing, ignore_index=-100)


@loss("loss.padding-never-counts")
def loss_divided_by_cells(model, src, tgt, label_smoothing=0.0):
    """Padding adds nothing to the sum, but counts in the mean."""
    return cross_entropy(model(src, tgt[:, :-1]), tgt[:, 1:], label_smoothing, reduction="none").mean()


@loss("loss.every-token-weighs-the-same")
def loss_summed_over_tokens(model, src, tgt, label_smoothing=0.0):
    """The loss is not divided by the number of tokens."""
    return cross_entropy(model(src, tgt[:, :-1]), tgt[:, 1:], label_smoothing, reduction="sum")


@loss("loss.every-token-weighs-the-same")
def loss_averaged_by_sentence(model, src, tgt, label_smoothing=0.0):
    """Each sentence weighs the same, so a word of a short one weighs more."""
    losses = cross_entropy(model(src, tgt[:, :-1]), tgt[:, 1:], label_smoothing, reduction="none")
    return (losses.sum(1) / (tgt[:, 1:] != PAD).sum(1)).mean()


@loss("loss.smoothing-spreads-the-label")
def label_smoothing_ignored(model, src, tgt, label_smoothing=0.0):
    """The `label_smoothing` argument never reaches the loss."""
    return cross_entropy(model(src, tgt[:, :-1]), tgt[:, 1:], 0.0)
