"""Bad input raises an error that names the argument, what came and what was expected."""

import torch
from torch import ones

from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import Scripted, assert_refuses, sentences, small_transformer

TGT, SRC = ones(3, 2, 6), ones(4, 2, 6)


def masked_calls(impl):
    """Each module with valid inputs, and the shape that each of its masks must have."""
    yield (
        impl.MultiheadAttention(6, 3),
        (TGT, SRC, SRC),
        {"key_padding_mask": {"batch": 2, "key": 4}, "attn_mask": {"query": 3, "key": 4}},
    )
    yield (
        impl.TransformerEncoderLayer(6, 3, 7),
        (SRC,),
        {"src_key_padding_mask": {"batch": 2, "key": 4}, "src_mask": {"query": 4, "key": 4}},
    )
    yield (
        impl.TransformerDecoderLayer(6, 3, 7),
        (TGT, SRC),
        {
            "tgt_mask": {"query": 3, "key": 3},
            "memory_mask": {"query": 3, "key": 4},
            "tgt_key_padding_mask": {"batch": 2, "key": 3},
            "memory_key_padding_mask": {"batch": 2, "key": 4},
        },
    )


@clause("errors.heads-must-divide-the-width", source="tutorial §1.1", claims=[18])
def test_heads_must_divide_the_width(impl):
    """A head count that does not divide the width is refused."""
    for heads in 4, 5, 12:
        assert_refuses(f"nheads is {heads}, expected a divisor of word_emb_dim=6", impl.MultiheadAttention, 6, heads)


@clause("errors.sizes-must-be-positive", source="erratum E19")
def test_sizes_must_be_positive(impl):
    """A width, head count, depth or table length below 1 is refused."""
    assert_refuses("nheads is 0, expected at least 1", impl.MultiheadAttention, 6, 0)
    assert_refuses("word_emb_dim is -2, expected at least 1", impl.MultiheadAttention, -2, 1)
    assert_refuses("word_emb_dim is 0, expected at least 1", impl.PositionalEncoding, 0)
    assert_refuses("max_len is 0, expected at least 1", impl.PositionalEncoding, 6, max_len=0)
    for stack in impl.TransformerEncoder, impl.TransformerDecoder:
        assert_refuses("num_layers is 0, expected at least 1", stack, torch.nn.Identity(), 0, None)


@clause("errors.inputs-must-fit", source="tutorial §1.1", claims=[30, 32])
def test_inputs_of_the_wrong_shape_are_refused(impl):
    """An input with the wrong rank, width, batch or length is refused, never broadcast or reinterpreted."""
    attention = impl.MultiheadAttention(6, 3)
    for message, inputs in {
        "query has shape [3, 2, 5], expected [query, batch, width=6]": (ones(3, 2, 5), SRC, SRC),
        "query has shape [3, 6], expected [query, batch, width=6]": (ones(3, 6), SRC, SRC),
        "key has shape [4, 1, 6], expected [key, batch=2, width=6]": (TGT, ones(4, 1, 6), SRC),
        "key has shape [4, 2, 7], expected [key, batch=2, width=6]": (TGT, ones(4, 2, 7), SRC),
        "value has shape [3, 2, 6], expected [key=4, batch=2, width=6]": (TGT, SRC, TGT),
    }.items():
        assert_refuses(message, attention, *inputs)
    encoder, decoder = impl.TransformerEncoderLayer(6, 3, 7), impl.TransformerDecoderLayer(6, 3, 7)
    assert_refuses("src has shape [4, 2, 5], expected [src, batch, width=6]", encoder, ones(4, 2, 5))
    assert_refuses("tgt has shape [3, 2, 5], expected [tgt, batch, width=6]", decoder, ones(3, 2, 5), SRC)
    assert_refuses("memory has shape [4, 4, 6], expected [src, batch=2, width=6]", decoder, TGT, ones(4, 4, 6))
    for batch_first, axes in (True, "batch, sequence"), (False, "sequence, batch"):
        positions = impl.PositionalEncoding(6, batch_first=batch_first)
        assert_refuses(f"x has shape [2, 3, 1], expected [{axes}, width=6]", positions, ones(2, 3, 1))


@clause("errors.masks-must-fit", source="tutorial §3", claims=[80, 150, 153])
def test_masks_of_the_wrong_shape_are_refused(impl):
    """A mask that is not exactly [batch, key] or [query, key] is refused under its own name."""
    for module, inputs, masks in masked_calls(impl):
        for name, axes in masks.items():
            rows, keys = axes.values()
            expected = ", ".join(f"{axis}={size}" for axis, size in axes.items())
            for shape in [keys], [1, keys], [rows, 1], [rows + 1, keys], [rows, keys, 1]:
                message = f"{name} has shape {shape}, expected [{expected}]"
                assert_refuses(message, module, *inputs, **{name: torch.zeros(shape)})


@clause("errors.masks-are-bool-or-float", source="erratum E19")
def test_integer_masks_are_refused(impl):
    """An integer mask is refused, since its 1 could mean either "attend" or "blocked"."""
    for module, inputs, masks in masked_calls(impl):
        for name, axes in masks.items():
            for dtype in torch.int64, torch.uint8:
                message = f"{name} has dtype {dtype}, expected bool (True = blocked) or float (added to the scores)"
                mask = ones(*axes.values(), dtype=dtype)
                assert_refuses(message, module, *inputs, error=TypeError, **{name: mask})


@clause("errors.max-len-bounds-the-sequence", source="tutorial §1.4", claims=[101])
def test_max_len_bounds_the_sequence_and_not_the_batch(impl):
    """`max_len` bounds the length of a sentence, and not the size of a batch."""
    positions = impl.PositionalEncoding(6, max_len=4)
    assert positions(ones(9, 4, 6)).shape == (9, 4, 6)
    assert_refuses("x has 5 positions, expected at most max_len=4", positions, ones(2, 5, 6))


@clause("errors.the-target-has-a-fixed-length", source="erratum E11")
def test_the_model_refuses_a_target_of_another_length(impl):
    """The model refuses unbatched ids, and a target of another batch size or length than its head reads."""
    model, ids = small_transformer(impl), sentences([3, 1])
    assert_refuses("src has shape [5], expected [batch, src]", model, ids[0], ids)
    assert_refuses("tgt has shape [1, 5], expected [batch=2, tgt_sequence_size=5]", model, ids, ids[:1])
    assert_refuses("tgt has shape [2, 10], expected [batch=2, tgt_sequence_size=5]", model, ids, ids.repeat(1, 2))


@clause("errors.sentences-must-fit-the-dictionary", source="errata E9, E11")
def test_unknown_words_and_long_sentences_are_refused(impl):
    """An unknown word is refused by name, and a sentence that is too long is refused, never cut."""
    english, to_tensor = impl.Dictionary(impl.en_dict), impl.transform_words_to_tensor
    unknown = "words has ['I', 'spider'], expected only the 15 words of the dictionary"
    assert_refuses(unknown, to_tensor, ["I", "am", "spider", "man"], english)
    assert_refuses("words has 9 tokens, expected at most sequence_size=8", to_tensor, ["i"] * 9, english)


@clause("errors.a-dictionary-numbers-its-words", source="tutorial §2.1", claims=[109])
def test_a_dictionary_starts_with_the_markers_and_has_no_gaps(impl):
    """A dictionary is refused unless its ids run from 0 without a gap and start with the three markers."""
    gap = "w2i has no word with id 3, expected each id below 5 once"
    assert_refuses(gap, impl.Dictionary, {"<bos>": 0, "<eos>": 1, "<pad>": 2, "a": 2, "b": 7})
    order = "w2i starts with ('<pad>', '<bos>', None), expected ('<bos>', '<eos>', '<pad>')"
    assert_refuses(order, impl.Dictionary, {"<pad>": 0, "<bos>": 1})


@clause("errors.batches-are-never-empty", source="erratum E18")
def test_an_empty_corpus_or_batch_is_refused(impl):
    """A corpus without examples and a batch without rows are refused."""
    dictionaries = impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict)
    empty = "corpus has no examples, expected a pair whose target has at least 2 tokens"
    assert_refuses(empty, impl.Dataset, *dictionaries, [])
    dataset = impl.Dataset(*dictionaries, impl.sentence_pair_demo)
    assert_refuses("batch_size is 0, expected at least 1", dataset.get_batch, 0)


@clause("errors.inference-checks-its-arguments", source="errata E11, E17")
def test_inference_refuses_what_it_cannot_do(impl):
    """Inference refuses a batch, an unknown setting, and a `max_length` that the model's head cannot reach."""
    infer, model, chinese = impl.infer_with_transformer, Scripted(1), impl.Dictionary(impl.cn_dict)
    assert_refuses("src has shape [2, 5], expected [batch=1, src]", infer, model, sentences([3, 1]), chinese)
    for length in 0, 10:
        message = f"max_length is {length}, expected 1 to 9 (the model's tgt_sequence_size + 1)"
        assert_refuses(message, infer, model, sentences([3]), chinese, length)
    unknown = "masking is 'causal', expected one of ('none', 'padding', 'triangular')"
    assert_refuses(unknown, infer, model, sentences([3]), chinese, masking="causal")
