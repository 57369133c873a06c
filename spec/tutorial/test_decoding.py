"""The key-value cache, and greedy decoding of a batch."""

import copy
from itertools import accumulate

import torch

from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import (
    BOS,
    EOS,
    PAD,
    ScriptedTranslator,
    assert_equal,
    sentences,
    small_translator,
    unpadded,
)

DECODING = "tutorial §2.4"


def assert_cached_equals_full(impl, src, tgt, stops, seed=0):
    for fused in False, True:
        model, cache = small_translator(impl, seed, fused=fused), impl.Cache()
        with torch.no_grad():
            memory = model.encode(src)
            chunks = [model.decode(src, tgt[:, :stop], memory, cache) for stop in stops]
            assert_equal(torch.cat(chunks, dim=1), model(src, tgt))


def talkative_translator(impl):
    """Random weights mostly repeat one word. These depend on the source and end their rows at different steps."""
    model = small_translator(impl, seed=92)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.fill_(name.endswith("weight"))  # gains of 1, biases of 0
    return model


@clause("cache.each-step-equals-the-full-pass", source=DECODING)
def test_cached_logits_equal_full_logits_at_every_step(impl):
    """Fed one position at a time, the cache gives the logits of the full pass at every step."""
    assert_cached_equals_full(impl, sentences([3]), sentences([4], seed=1), stops=range(1, 7))


@clause("cache.holds-in-ragged-batches", source=DECODING)
def test_cached_logits_equal_full_logits_under_padding(impl):
    """That holds for rows of different lengths too: source padding stays masked at every step."""
    assert_cached_equals_full(impl, sentences([1, 5, 3]), sentences([4, 0, 2], seed=1), stops=range(1, 7))


@clause("cache.holds-in-chunks", source=DECODING)
def test_cached_logits_equal_full_logits_in_chunks(impl):
    """Fed in chunks of any size, each position sees the cached positions and the earlier ones of its chunk."""
    for seed, chunks in enumerate([(2, 3, 1, 2), (1, 1), (1, 4), (4, 4, 3)]):
        src, tgt = sentences([4, 1], seed), sentences([sum(chunks) - 2] * 2, seed + 1)
        assert_cached_equals_full(impl, src, tgt, list(accumulate(chunks)), seed)


@clause("cache.projects-each-position-once", source=DECODING)
def test_decoding_never_repeats_work(impl):
    """Decoding projects the source once and each target position once."""
    model, projected = talkative_translator(impl), {}
    for name in "encoder.layers.1.self_attn", "decoder.layers.1.multihead_attn", "decoder.layers.1.self_attn":
        lengths = projected[name] = []
        projection = model.get_submodule(name).k_in_proj
        projection.register_forward_hook(lambda _, args, keys, lengths=lengths: lengths.append(len(keys)))
    steps = impl.greedy_decode(model, sentences([1, 5, 3, 4]), 6).size(1) - 1
    assert [sum(lengths) for lengths in projected.values()] == [7, 7, steps] and steps > 1


@clause("cache.nothing-survives-a-call", source=DECODING)
def test_no_state_survives_decoding(impl):
    """Decoding leaves nothing behind: the next call answers as a fresh copy of the model does."""
    model, first, second = talkative_translator(impl), sentences([1, 5, 3, 4]), sentences([1, 5, 3, 4], seed=1)
    fresh = copy.deepcopy(model)
    impl.greedy_decode(model, first, 8)
    with torch.no_grad():
        assert_equal(model(second, first), fresh(second, first))
    assert_equal(impl.greedy_decode(model, second, 8), impl.greedy_decode(fresh, second, 8))


@clause("decoding.a-batch-equals-its-rows", source=DECODING)
def test_a_batch_decodes_as_its_rows_do_alone(impl):
    """Each row of a batch gets the words that greedy decoding without a cache gives it alone."""
    model, src = talkative_translator(impl), sentences([1, 5, 3, 4])
    expected = []
    for row in src:
        words = [BOS]
        while len(words) < 8 and words[-1] != EOS:
            logits = model(unpadded(row), torch.tensor([words]))[0, -1]
            words.append(max({EOS, *range(3, 13)}, key=logits.__getitem__))
        expected.append(words)
    assert len({len(words) for words in expected}) > 2, "the rows must end at different steps to show anything"
    assert [unpadded(row)[0].tolist() for row in impl.greedy_decode(model, src, 8)] == expected


@clause("decoding.rows-stop-at-their-own-eos", source=DECODING)
def test_each_row_stops_at_its_own_eos(impl):
    """A row is padded after its own <eos>, the others go on, and decoding ends with the last of them."""
    model = ScriptedTranslator([EOS, 4, 5, 6, 7, 8], [3, 4, 5, EOS, 7, 8], [6, EOS, EOS, 7, 7, 8])
    expected = [[BOS, EOS, PAD, PAD, PAD], [BOS, 3, 4, 5, EOS], [BOS, 6, EOS, PAD, PAD]]
    assert impl.greedy_decode(model, sentences([1, 2, 3]), 7).tolist() == expected
    assert model.prefixes == [[row[:n] for row in expected] for n in range(1, 5)]


@clause("decoding.stops-at-max-length", source=DECODING)
def test_unfinished_rows_are_cut_at_max_length(impl):
    """A row without <eos> is cut at `max_length`, which counts <bos>."""
    for length in 1, 2, 4:
        model = ScriptedTranslator([3, 4, 5, 6, 7], [7, 6, 5, 4, 3])
        expected = [[BOS, 3, 4, 5][:length], [BOS, 7, 6, 5][:length]]
        assert impl.greedy_decode(model, sentences([1, 2]), length).tolist() == expected


@clause("decoding.runs-in-eval-mode", source="erratum E4")
def test_decoding_is_in_eval_mode_and_restores_the_mode(impl):
    """Decoding runs in eval mode without gradients, and gives the model its mode back."""
    for training in True, False:
        model = ScriptedTranslator([3, EOS, 4, 5]).train(training)
        assert not impl.greedy_decode(model, sentences([1]), 4).is_inference(), "the result cannot be trained on"
        assert (set(model.modes), model.training) == ({(False, False)}, training)
