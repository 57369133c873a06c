"""Greedy decoding, on models that follow a script."""

import contextlib
import io

import torch

from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import BOS, EOS, PAD, Scripted, assert_equal

SRC = torch.tensor([[0, 3, 5, 13, 14, 1, 2, 2]])
我, 是, 人 = 8, 3, 9


def infer(impl, model, *args, **options):
    return impl.infer_with_transformer(model, SRC, impl.Dictionary(impl.cn_dict), *args, **options)


@clause("greedy.feeds-back-the-best-word", source="tutorial §2.4", claims=[135, 137, 138])
def test_each_step_appends_the_best_word(impl):
    """Decoding starts from <bos>; each step appends the best word and feeds the padded prefix back with the source."""
    model = Scripted([我, 人], [是, 我], EOS, tgt_sequence_size=7)
    infer(impl, model)
    assert [tgt.tolist() for _, tgt, _ in model.calls] == [[[BOS, 我, 是][:n] + [PAD] * (7 - n)] for n in (1, 2, 3)]
    assert all(torch.equal(src, SRC) and not masks for src, _, masks in model.calls)


@clause("greedy.stops-at-eos", source="tutorial §2.4", claims=[139])
def test_decoding_stops_at_eos(impl):
    """Decoding stops at the first <eos> and returns the words with both markers."""
    assert infer(impl, Scripted(我, 是, EOS, 人, EOS)) == ["<bos>", "我", "是", "<eos>"]
    assert infer(impl, Scripted(EOS, 人, EOS)) == ["<bos>", "<eos>"]


@clause("greedy.stops-at-max-length", source="tutorial §2.4", claims=[140])
def test_decoding_stops_at_max_length(impl):
    """Otherwise decoding stops at `max_length`, which counts <bos>, and adds no <eos>."""
    assert infer(impl, Scripted(*[人] * 20)) == ["<bos>"] + ["人"] * 7
    for length in 1, 2, 13:
        assert infer(impl, Scripted(*[人] * 20, tgt_sequence_size=12), length) == ["<bos>"] + ["人"] * (length - 1)


@clause("greedy.never-says-bos-or-pad", source="erratum E19")
def test_bos_and_pad_are_never_chosen(impl):
    """When <bos> or <pad> scores best, decoding takes the best real word."""
    assert infer(impl, Scripted([BOS, PAD, 我, 是], [PAD, EOS])) == ["<bos>", "我", "<eos>"]


@clause("greedy.keeps-the-masks-of-training", source="erratum E6")
def test_every_step_gets_the_settings_masks(impl):
    """Every step gets the masks of the chosen setting, made for its own prefix."""
    for masking in "padding", "triangular":
        model = Scripted(我, 是, EOS)
        infer(impl, model, masking=masking)
        assert len(model.calls) == 3
        for src, tgt, masks in model.calls:
            assert_equal(masks, impl.masks_for(masking, src, tgt))


@clause("greedy.runs-in-eval-mode", source="erratum E4")
def test_inference_is_in_eval_mode_and_restores_the_modes(impl):
    """Inference runs in eval mode without gradients, and gives each submodule its mode back, even after an error."""
    for whole, part in (True, True), (False, False), (True, False):
        for script in (我, EOS), (我, 是):  # the second runs out, and raises
            model = Scripted(*script).train(whole)
            model.part.train(part)
            with contextlib.suppress(IndexError):
                infer(impl, model)
            assert model.modes == [(False, False, False)] * 2
            assert (model.training, model.part.training) == (whole, part)


@clause("greedy.prints-both-sentences", source="tutorial §2.4", claims=[143])
def test_translate_prints_the_sentence_and_its_translation(impl):
    """`translate` prints the tokens after "Input sentence:" and those of the translation after "After translate:"."""
    model, words = Scripted(我, 是, 人, tgt_sequence_size=3), ("<bos>", "i", "am", "<eos>")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        impl.translate(model, words, impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict), masking="padding")
    assert printed.getvalue().splitlines() == [
        "Input sentence: ['<bos>', 'i', 'am', '<eos>']",
        "After translate: ['<bos>', '我', '是']",
    ]
    src, tgt, masks = model.calls[0]
    assert src.tolist() == [[0, 3, 5, 1, 2, 2, 2, 2]]
    assert_equal(masks, impl.masks_for("padding", src, tgt))
