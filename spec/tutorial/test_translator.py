"""The translator for a real corpus, and its loss."""

import math

import torch

from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import (
    PAD,
    assert_equal,
    assert_refuses,
    randomised,
    seeded,
    sentences,
    small_translator,
    unpadded,
)

PAPER = "Vaswani et al. 2017"


def surprises(model, src, tgt):
    """-log P of every word in the vocabulary after each prefix of one unpadded pair: [tgt - 1, vocab]."""
    return torch.stack([-model(src, tgt[:, :n])[0, -1].log_softmax(dim=-1) for n in range(1, tgt.size(1))])


@clause("translator.formula", source=f"{PAPER} §3.4")
def test_the_translator_is_the_tutorials_blocks_with_a_head_at_each_position(impl):
    """Scaled embeddings plus positions pass both stacks, and each output is scored against the target embeddings."""
    src, tgt = sentences([4, 1]), sentences([2, 3], seed=1)
    angle = torch.arange(6).double()[:, None, None] / 10 ** torch.arange(4)  # 10000^(2i/8) = 10^i
    pe = torch.stack([angle.sin(), angle.cos()], dim=-1).flatten(start_dim=2)
    for fused in False, True:
        model = small_translator(impl, fused=fused)
        memory = model.encoder(math.sqrt(8) * model.src_word_emb(src.T) + pe, None, src == PAD)
        target = math.sqrt(8) * model.tgt_word_emb(tgt.T) + pe[:5]
        output = model.decoder(target, memory, impl.get_upper_triangular(5), None, None, src == PAD)
        assert_equal(model(src, tgt), output.transpose(0, 1) @ model.tgt_word_emb.weight.T)


@clause("translator.is-built-as-asked", source=f"{PAPER} §5.4")
def test_the_translator_is_built_as_asked(impl):
    """The translator is fused by default, its layers start different, and embeddings and sublayer outputs drop out."""
    for options, rate, fused in ({}, 0.1, True), ({"dropout_prob": 0.25, "fused": False}, 0.25, False):
        with seeded():
            model = impl.Translator(300, 400, 16, 2, 3, 12, **options)
        parts = dict(model.named_modules())
        attentions = [part for name, part in parts.items() if name.endswith("attn")]
        assert [(part.num_heads, part.dropout_prob, part.fused) for part in attentions] == [(2, 0.0, fused)] * 9
        assert len({part.out_proj.weight[0, 0].item() for part in attentions}) == 9
        assert {part.out_features for name, part in parts.items() if name.endswith("linear1")} == {12}
        for name, part in parts.items():
            if "dropout" in name:
                assert part.p == (0.0 if name.endswith(".dropout") else rate)
        for embedding, words in (model.src_word_emb, 300), (model.tgt_word_emb, 400):
            assert embedding.weight.shape == (words, 16)
            assert abs(embedding.weight.std().item() * math.sqrt(16) - 1) < 0.05
    model = small_translator(impl, dropout_prob=1.0).train()
    assert not model.embed(model.src_word_emb, sentences([3])).any()


@clause("translator.never-sees-its-answer", source=f"{PAPER} §3.2.3")
def test_logits_depend_only_on_the_prefix(impl):
    """The logits at a position are those of the target cut off after that position."""
    model, src, tgt = small_translator(impl), sentences([4, 1]), sentences([2, 5], seed=1)
    logits = model(src, tgt)
    for length in range(1, 7):
        assert_equal(logits[:, :length], model(src, tgt[:, :length]))


@clause("translator.takes-any-length", source="erratum E11")
def test_the_translator_has_no_longest_sentence(impl):
    """The translator has no longest sentence: a source of 5,002 tokens is read to its end."""
    model, src, tgt = randomised(impl.Translator(11, 13, 4, 1, 1, 4)), sentences([5000]), sentences([9])
    with torch.no_grad():
        memory = model.encode(src)
        assert memory.shape == (5002, 1, 4)
        assert not torch.equal(model.decode(src, tgt, memory), model.decode(src[:, :-1], tgt, memory[:-1]))


@clause("translator.checks-its-arguments", source="erratum E19")
def test_the_translator_refuses_bad_arguments(impl):
    """Unbatched ids, batches of different sizes and a `max_length` below 1 are refused by name."""
    model, ids = small_translator(impl), sentences([3, 1])
    assert_refuses("src has shape [5], expected [batch, src]", model, ids[0], ids)
    assert_refuses("tgt has shape [1, 5], expected [batch=2, tgt]", model, ids, ids[:1])
    assert_refuses("max_length is 0, expected at least 1", impl.greedy_decode, model, ids, 0)


@clause("loss.labels-are-shifted-once", source=f"{PAPER} §3.1")
def test_each_word_is_predicted_from_the_words_before_it(impl):
    """The loss is the mean of -log P(word | source, words before it), from the first word to <eos>."""
    model, src, tgt = small_translator(impl), sentences([3]), sentences([4], seed=1)
    assert_equal(impl.translation_loss(model, src, tgt), surprises(model, src, tgt)[range(5), tgt[0, 1:]].mean())


@clause("loss.padding-never-counts", source="tutorial §3.1")
def test_extra_padding_changes_neither_loss_nor_gradients(impl):
    """More padding on either side changes neither the loss nor any gradient."""
    model, src, tgt = small_translator(impl), sentences([3]), sentences([4], seed=1)
    results = []
    for extra in 0, 3:
        padded = [torch.nn.functional.pad(ids, (0, extra), value=PAD) for ids in (src, tgt)]
        loss = impl.translation_loss(model, *padded, 0.1)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert_equal(*results)


@clause("loss.every-token-weighs-the-same", source="torch.nn.functional.cross_entropy")
def test_the_loss_of_a_batch_is_the_mean_over_its_tokens(impl):
    """The loss of a ragged batch is the mean over its real tokens, not over its sentences or its cells."""
    model, src, tgt = small_translator(impl), sentences([1, 4]), sentences([5, 1], seed=1)
    long, short = (impl.translation_loss(model, unpadded(src[row]), unpadded(tgt[row])) for row in range(2))
    assert_equal(impl.translation_loss(model, src, tgt), (6 * long + 2 * short) / 8)


@clause("loss.smoothing-spreads-the-label", source=f"{PAPER} §5.4")
def test_label_smoothing_mixes_in_the_uniform_label(impl):
    """Label smoothing moves that share of each label evenly onto the whole vocabulary."""
    model, src, tgt = small_translator(impl), sentences([3]), sentences([4], seed=1)
    expected = 0.75 * impl.translation_loss(model, src, tgt) + 0.25 * surprises(model, src, tgt).mean()
    assert_equal(impl.translation_loss(model, src, tgt, 0.25), expected)
