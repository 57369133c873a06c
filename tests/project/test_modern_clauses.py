"""Every clause about today's decoder fails on a fault that is seeded in a copy of `impl/modern`."""

import importlib
import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tools import modern_golden
from transformer_spec import golden, impl
from transformer_spec.conformance import test_modern as conformance
from transformer_spec.core.clause import NotRun, clauses_in
from transformer_spec.impl import modern
from transformer_spec.spec import test_modern as properties
from transformer_spec.spec.examples import USUAL
from transformer_spec.spec.modern import subjects, test_forward, test_generate

FILES = properties, test_forward, test_generate, conformance
CLAUSES = {clause.id: clause for file in FILES for clause in clauses_in(file)}

EDITS = [  # the clause, a piece of the source, and what takes its place
    ("rotary.only-distance-counts", "positions[:, None] * freq", "positions[:, None].bfloat16() * freq"),
    ("rotary.only-distance-counts", "self.key(x)), positions", "self.key(x)), -positions"),
    ("rotary.keeps-length", "first * cos - second", "first * cos + second"),
    ("groups.share-key-and-value", "v.repeat_interleave(group, dim=1)", "v.repeat(1, group, 1, 1)"),
    ("window.hides-what-lies-beyond", "distance >= window", "distance > window"),
    ("window.hides-what-lies-beyond", "distance >= window", "distance >= window - 1"),
    ("window.hides-what-lies-beyond", "if window is not None", "if key_padding_mask is not None"),
    ("window.hides-what-lies-beyond", "if window is not None", "if len(positions) == keys"),
    ("modern.is-causal", "distance < 0", "distance < -1"),
    ("modern.padding-is-invisible", " & (distance != 0)", ""),
    ("modern.cache-equals-one-pass", "self.key(x)), positions", "self.key(x)), positions - start"),
    ("modern.cache-holds-each-key-once", "k, v = cache.extend(self, k, v)", "cache.extend(self, q, q)"),
    ("modern.half-precision-keeps-positions", "dtype=precise", "dtype=x.dtype"),
    ("modern.half-precision-norm-does-not-overflow", "precise.square()", "x.square()"),
    ("modern.ties-on-request", "weight = self.head.weight", "weight.data = self.head.weight.data"),
    ("modern.experts-are-the-routers-best", "topk(self.top)", "topk(self.top, largest=False)"),
    ("modern.refuses-bad-sizes", "not value > 0", "value < 0"),
    ("modern.sizes-are-named-and-fixed", "frozen=True", "frozen=False"),
    ("modern.sizes-are-named-and-fixed", "kw_only=True", "kw_only=False"),
    ("modern.refuses-bad-arguments", "(labels[:, 1:] == IGNORED)", "(labels == IGNORED)"),
    ("modern.greedy-is-the-argmax-loop", "cache).logits[:, -1]", "cache).logits[:, 0]"),
    ("modern.generation-reads-each-token-once", "self(new, key_padding_mask, cache)", "self(ids, key_padding_mask)"),
    ("modern.rows-end-on-their-own", "ended.all()", "ended.any()"),
    ("modern.rows-end-on-their-own", "new == eos_id", "new <= eos_id"),
    ("modern.padded-prompts-go-on-as-alone", "value=False", "value=True"),
    ("modern.samples-at-its-temperature", "logits / temperature", "logits * temperature"),
    ("modern.refuses-bad-prompts", "key_padding_mask[:, -1].any()", "key_padding_mask[:, -1].all()"),
    ("modern.norm-is-torchs", " + self.eps", ""),
    ("modern.rotation-is-torchs", "x.device) / half", "x.device) / (2 * half)"),
    ("modern.attention-is-torchs", "config.head_width**0.5", "config.width**0.5"),
    ("modern.attention-is-torchs", "q @ k.mT", "q @ k.mT.detach()"),
    ("modern.swiglu-is-torchs", "F.silu(self.gate(x)) * self.up(x)", "F.silu(self.gate(x) * self.up(x))"),
    ("modern.model-is-torchs", "self.feed_forward_norm(x)", "self.attention_norm(x)"),
    ("modern.loss-is-torchs", "labels[:, 1:], ignore", "labels[:, :-1], ignore"),
    ("golden.modern-decoder", "rotary_base: float = 10_000.0", "rotary_base: float = 10_001.0"),
]


class SoftmaxOverTokens(modern.Mixture):
    def shares(self, logits):
        return super().shares(logits.softmax(-2))


class Capacity(modern.Mixture):
    """An expert takes twelve tokens, which only a crowd exceeds."""

    def shares(self, logits):
        shares = super().shares(logits)
        return shares * ((shares > 0).flatten(0, 1).cumsum(0) <= 12).view_as(shares)


@pytest.fixture
def edited(tmp_path, monkeypatch):
    def load(old, new):
        copy = shutil.copytree(Path(impl.__file__).parent, tmp_path / "edited", ignore=shutil.ignore_patterns("*.pyc"))
        (copy / "__init__.py").write_text("")
        (file,) = [file for file in (copy / "modern").glob("*.py") if old in file.read_text()]
        file.write_text(file.read_text().replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("edited.modern")

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "edited"]:
        del sys.modules[name]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(golden, "FOLDER", shutil.copytree(golden.FOLDER, tmp_path / "golden"))
    return golden.FOLDER


def run(id, package=modern, builder=subjects.decoder):
    if CLAUSES[id].kinds:
        subject = USUAL.subject(builder)
        CLAUSES[id].function(subject, subject.case())
    else:
        CLAUSES[id].function(SimpleNamespace(modern=package))


def test_every_clause_has_a_fault():
    assert {id for id, _, _ in EDITS} | {"experts.tokens-are-independent"} == set(CLAUSES)


@pytest.mark.parametrize("id, old, new", EDITS)
def test_a_fault_fails_an_assertion_of_its_clause(edited, id, old, new):
    package = edited(old, new)
    with pytest.raises(AssertionError):
        run(id, package, partial(subjects.decoder, package=package))


@pytest.mark.parametrize("mixture", [SoftmaxOverTokens, Capacity])
def test_experts_that_read_other_tokens_fail(mixture):
    with pytest.raises(AssertionError, match="other tokens change"):
        run("experts.tokens-are-independent", builder=partial(subjects.with_experts, mixture=mixture))


@pytest.mark.parametrize("id", ["rotary.only-distance-counts", "rotary.keeps-length"])
@pytest.mark.parametrize(
    "table", ["angles.cos().bfloat16(), angles.sin().bfloat16()", "2 * angles.cos(), -2 * angles.sin()"]
)
def test_a_rounded_scaled_or_backward_table_is_sound(edited, id, table):
    run(id, builder=partial(subjects.decoder, package=edited("angles.cos(), angles.sin()", table)))


def test_a_window_that_no_input_reached_is_not_passed():
    def wide(shape, sizes, seed):
        model = subjects.small_decoder(modern, window=4096)
        return subjects.as_subject(model, sizes, measured=subjects.measure(modern, model))

    with pytest.raises(NotRun):
        run("window.hides-what-lies-beyond", builder=wide)


def test_the_writer_reproduces_its_golden_and_touches_no_other(folder):
    others = {path: path.read_bytes() for path in folder.glob("*.*") if path.stem != "modern"}
    before = golden.modern.read()
    expected = {name: tensor.clone() for name, tensor in before.results.items()}
    (folder / "modern.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="golden/modern.safetensors is missing"):
        run("golden.modern-decoder")
    modern_golden.main()
    torch.testing.assert_close(golden.modern.read().results, expected)
    assert {path: path.read_bytes() for path in others} == others


def test_a_damaged_golden_or_another_version_is_refused(folder):
    (folder / "modern.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="golden/modern.safetensors is damaged"):
        run("golden.modern-decoder")
    (folder / "modern.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="has version 2, expected 1"):
        run("golden.modern-decoder")


def test_the_example_of_the_page_runs():
    page = (Path(__file__).parents[2] / "docs/modern.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
