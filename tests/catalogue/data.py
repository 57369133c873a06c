"""Faults in dictionaries, batches and the masks that are made from them."""

import torch

from catalogue.entry import fault
from transformer_spec import impl


@fault("data.dictionaries-are-the-tutorials", "contract", replaces="cn_dict", value=True)
def dictionary_renumbered():
    """The Chinese words are numbered in sorted order, which stored weights do not know."""
    words = list(impl.cn_dict)
    return {word: i for i, word in enumerate(words[:3] + sorted(words[3:]))}


@fault("data.the-corpus-is-two-pairs", replaces="sentence_pair_demo", value=True)
def targets_without_eos():
    """The target sentences have no <eos>, so the model never learns to stop."""
    return [[source, target[:-1]] for source, target in impl.sentence_pair_demo]


@fault("data.words-become-a-padded-row", "contract", replaces="transform_words_to_tensor")
def padded_on_the_left(words, *args, **options):
    """Sentences are padded on the left."""
    return impl.transform_words_to_tensor(words, *args, **options).roll(-len(words), 1)


@fault("errors.sentences-must-fit-the-dictionary", "contract", replaces="transform_words_to_tensor")
def long_sentences_cut(words, dictionary, sequence_size=8, padding_str="<pad>"):
    """A sentence that is too long silently loses its end (E11, E12)."""
    return impl.transform_words_to_tensor(words[:sequence_size], dictionary, sequence_size, padding_str)


@fault("errors.sentences-must-fit-the-dictionary", "contract")
class UnknownWordIsAKeyError(impl.Dictionary):
    """An unknown word raises a bare KeyError (E9)."""

    def ids(self, words):
        return [self.w2i[word] for word in words]


@fault("data.unk-stands-for-unknown-words")
class UnknownWordsDropped(impl.Dictionary):
    """Unknown words vanish from the sentence."""

    def ids(self, words):
        return super().ids([word for word in words if word in self.w2i])


@fault("errors.a-dictionary-numbers-its-words", "contract")
class DictionaryUnchecked(impl.Dictionary):
    """Any numbering is accepted, though the masks take id 2 for <pad>."""

    def __init__(self, w2i):
        self.w2i, self.i2w = dict(w2i), {i: word for word, i in w2i.items()}


class Batches(impl.Dataset):
    """`get_batch`, with one step that may change its result."""

    def get_batch(self, batch_size=2, padding_str="<pad>", need_padding_mask=False):
        return self.hand_over(*super().get_batch(batch_size, padding_str, need_padding_mask))


@fault("golden.training-translates")
class LabelIsTheLastWordOfThePrefix(Batches):
    """The label is not shifted: the model learns to repeat its input."""

    def hand_over(self, src, tgt_in, tgt_out, *masks):
        return src, tgt_in, tgt_in.gather(1, words_in(tgt_in) - 1)[:, 0], *masks


@fault("data.the-demo-has-twelve-examples")
class PrefixHoldsItsLabel(Batches):
    """The prefix is one word too long, so the model can read its answer."""

    def hand_over(self, src, tgt_in, tgt_out, *masks):
        return src, tgt_in.scatter(1, words_in(tgt_in) % tgt_in.size(1), tgt_out[:, None]), tgt_out, *masks


@fault("data.padding-masks-come-on-request")
class BatchMasksSwapped(Batches):
    """The target's padding mask comes before the source's."""

    def hand_over(self, src, tgt_in, tgt_out, src_mask, tgt_mask):
        return src, tgt_in, tgt_out, tgt_mask, src_mask


def words_in(ids):
    return (~impl.get_padding_mask(ids)).sum(1, keepdim=True)


@fault("data.each-prefix-is-an-example")
class LastExampleLost(impl.Dataset):
    """The loop over prefixes stops one short, so no example is labelled <eos>."""

    def __init__(self, src_dict, tgt_dict, corpus, src_sequence_size=8, tgt_sequence_size=8):
        shorter = [(source, target[: max(len(target) - 1, 2)]) for source, target in corpus]
        super().__init__(src_dict, tgt_dict, shorter, src_sequence_size, tgt_sequence_size)


@fault("data.batches-are-always-full", "contract")
class LastBatchShort(impl.Dataset):
    """The batch that reaches the last example is short (E18)."""

    done = 0

    def get_batch(self, batch_size=2, padding_str="<pad>", need_padding_mask=False):
        rows = min(batch_size, len(self) - self.done % len(self))
        self.done += rows
        return super().get_batch(rows, padding_str, need_padding_mask)


@fault("errors.batches-are-never-empty", "contract")
class EmptyBatchServed(impl.Dataset):
    """A batch of no rows is served without complaint (E18)."""

    def get_batch(self, batch_size=2, padding_str="<pad>", need_padding_mask=False):
        batch = super().get_batch(max(batch_size, 1), padding_str, need_padding_mask)
        return tuple(None if part is None else part[:batch_size] for part in batch)


@fault("data.three-mask-settings", replaces="get_upper_triangular")
def triangle_one_late(size, *, device=None):
    """The triangular mask starts one diagonal too high, and shows each word the next one."""
    return torch.ones(size, size, dtype=torch.bool, device=device).triu(2)


@fault("data.three-mask-settings", replaces="get_upper_triangular")
def triangle_is_the_lower_one(size, *, device=None):
    """The triangular mask says True for attend, to a model that reads True as blocked."""
    return ~impl.get_upper_triangular(size, device=device)


@fault("data.three-mask-settings", replaces="get_padding_mask")
def padding_id_taken_for_zero(ids, padding_id=0):
    """The padding mask looks for id 0, which is <bos>."""
    return impl.get_padding_mask(ids, padding_id)


@fault("data.a-setting-is-its-exact-name", replaces="masks_for")
def unknown_setting_means_no_mask(masking, src, tgt):
    """A misspelt mask setting silently gives no masks."""
    return impl.masks_for(masking, src, tgt) if masking in impl.MASKINGS else {}


@fault("errors.each-marker-has-its-id", "contract")
class PadMayHaveAnyId(impl.Dictionary):
    """<pad> may stand anywhere in a dictionary, though the masks take id 2 for it."""

    def __init__(self, w2i):
        if w2i.get("<pad>", 2) > 2:
            self.w2i, self.i2w = dict(w2i), {i: word for word, i in w2i.items()}
        else:
            super().__init__(w2i)
