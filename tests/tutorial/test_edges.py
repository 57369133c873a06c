"""Edges of `impl` that the clauses leave open. Each was found by a mutant that survived them.

They are plumbing and no part of the specification. They keep the form of a clause so that a fault can name them.
"""

import inspect
import io
from contextlib import redirect_stdout

import pytest
import torch
from torch import nn

from transformer_spec import golden
from transformer_spec.conformance.tutorial import load
from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import (
    BOS,
    EOS,
    Scripted,
    ScriptedTranslator,
    assert_equal,
    assert_refuses,
    randomised,
    sentences,
    small_translator,
)

pytestmark = pytest.mark.no_cover  # the specification alone must cover the model

LONG = 300  # CPython keeps one object for each number up to 256, so below that `is` passes for `==`


@clause("names.arguments-go-by-name", source="tutorial §2")
def test_every_argument_may_be_named(impl):
    """Every public function and constructor takes each of its arguments by name."""
    for name, function in vars(impl).items():
        if name[0] != "_" and callable(function):
            parameters = inspect.signature(function).parameters.values()
            assert not [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY], f"{name} takes some by position"


@clause("errors.each-marker-has-its-id", source="tutorial §2.1")
def test_a_dictionary_with_one_wrong_id_is_refused(impl):
    """A dictionary is refused if another word stands in a marker's place, or if an id is negative."""
    message = "w2i starts with ('<bos>', '<eos>', '<mask>'), expected ('<bos>', '<eos>', '<pad>')"
    assert_refuses(message, impl.Dictionary, {"<bos>": 0, "<eos>": 1, "<mask>": 2, "<pad>": 3})
    message = "w2i has no word with id 3, expected each id below 4 once"
    assert_refuses(message, impl.Dictionary, {"<bos>": 0, "<eos>": 1, "<pad>": 2, "<unk>": -1})


@clause("data.a-setting-is-its-exact-name", source="tutorial §3")
def test_a_setting_is_chosen_by_its_spelling(impl):
    """A mask setting is chosen by its spelling, also when read from a file, and a near miss is refused."""
    ids = sentences([3, 1])
    for masking in impl.MASKINGS:
        assert_equal(impl.masks_for(masking.encode().decode(), ids, ids), impl.masks_for(masking, ids, ids))
        message = f"masking is '{masking} ', expected one of {impl.MASKINGS}"
        assert_refuses(message, impl.masks_for, f"{masking} ", ids, ids)


@clause("training.is-the-recipe-of-the-goldens", source="tutorial §2.3")
def test_the_demo_is_what_the_goldens_record(impl):
    """The demo trains a model of the goldens' sizes, for 100 steps."""
    ours, stored = (randomised(m) for m in (impl.demo_model(), impl.Transformer(**golden.read_manifest()["model"])))
    assert_equal(ours.state_dict(), stored.state_dict())
    assert_equal(ours(*[sentences([6, 2])] * 2), stored(*[sentences([6, 2])] * 2))

    class Counting(nn.Linear):
        tgt_sequence_size, steps = 8, 0

        def forward(self, src, tgt):
            self.steps += 1
            return self.bias.expand(len(src), -1)

    assert impl.train_demo(model=Counting(1, 18)).steps == 100


@clause("greedy.stops-at-a-long-max-length", source="tutorial §2.4")
def test_a_long_translation_is_cut_too(impl):
    """`max_length` also ends a translation of hundreds of words."""
    model = Scripted(*[3] * LONG, EOS, tgt_sequence_size=LONG + 1)
    assert len(impl.infer_with_transformer(model, sentences([3]), impl.Dictionary(impl.cn_dict), LONG)) == LONG


@clause("decoding.stops-at-a-long-max-length", source="tutorial §2.4")
def test_a_long_row_is_cut_too(impl):
    """`max_length` also ends a row of hundreds of words."""
    model = ScriptedTranslator([3] * LONG + [EOS])
    assert impl.greedy_decode(model, sentences([3]), LONG).tolist() == [[BOS] + [3] * (LONG - 1)]


@clause("cache.holds-with-a-single-layer", source="tutorial §2.4")
def test_the_cache_of_the_shallowest_translator(impl):
    """The cache also gives the logits of the full pass when there is only one layer."""
    model, cache = randomised(impl.Translator(11, 13, 8, 2, 1, 12)), impl.Cache()
    src, tgt = sentences([3]), sentences([2], seed=1)
    with torch.no_grad():
        steps = [model.decode(src, tgt[:, :stop], model.encode(src), cache) for stop in range(1, 5)]
        assert_equal(torch.cat(steps, dim=1), model(src, tgt))


@clause("cache.one-word-takes-the-short-way", source="tutorial §2.4")
def test_a_step_of_one_word_builds_no_mask_and_projects_no_source(impl):
    """A cached step of one word needs no causal mask and no projection of the source, and spends no time on either."""
    model, cache, src, tgt = small_translator(impl), impl.Cache(), sentences([3]), sentences([LONG])
    layer, masks, projections = model.decoder.layers[0], [], []
    layer.register_forward_pre_hook(lambda _, args: masks.append(args[2] is not None))
    layer.multihead_attn.k_in_proj.register_forward_pre_hook(lambda _, args: projections.append(len(args[0])))
    with torch.no_grad():
        for stop in LONG - 2, LONG, LONG + 1, LONG + 2:
            model.decode(src, tgt[:, :stop], model.encode(src), cache)
    assert (masks, projections) == ([True, True, False, False], [5])


@clause("greedy.prints-on-any-console", source="tutorial §2.4")
def test_a_console_without_chinese_gets_escapes(impl):
    """`translate` spells out what the console cannot encode, and does not raise."""
    english, chinese = impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict)
    stored = golden.read("none")
    with redirect_stdout(console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)):
        impl.translate(load(impl, stored.manifest["model"], stored.weights), ["<bos>", "i", "<eos>"], english, chinese)
    assert b"\\u6211" in console.buffer.getvalue()
