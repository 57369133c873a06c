"""The golden clauses go red for the right reason, and the writer says what it changed."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save
from torch import nn

from tools import goldens as writer
from transformer_spec import golden, impl
from transformer_spec.conformance import test_golden as clauses
from transformer_spec.conformance import test_torch_quirks as quirks
from transformer_spec.conformance.test_whole_model import (
    test_the_model_is_torchs_between_embeddings_and_a_head as whole,
)

compare = clauses.test_every_step_has_the_stored_logits_and_attention_maps


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(golden, "FOLDER", shutil.copytree(golden.FOLDER, tmp_path / "golden"))
    return golden.FOLDER


def impl_with(change):
    def build(*args, **kwargs):
        model = impl.Transformer(*args, **kwargs)
        change(model)
        return model

    return SimpleNamespace(**vars(impl) | {"Transformer": build})


def test_the_goldens_stay_under_a_megabyte():
    assert sum(path.stat().st_size for path in golden.FOLDER.glob("*.*")) < 1_000_000


@pytest.mark.parametrize("name", ["manifest.json", *(f"{masking}.safetensors" for masking in golden.MASKINGS)])
def test_a_missing_file_fails_and_is_not_rewritten(folder, name):
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"golden/{name} is missing.*nox -s golden"):
        compare(impl)
    assert not (folder / name).exists()


def test_a_damaged_file_is_named(folder):
    (folder / "padding.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="golden/padding.safetensors is damaged"):
        compare(impl)


def test_another_format_version_is_refused(folder):
    (folder / "manifest.json").write_text(json.dumps(golden.read_manifest() | {"version": 2}))
    with pytest.raises(ValueError, match="has version 2, expected 1"):
        compare(impl)


def test_a_change_in_our_code_is_blamed_on_our_code():
    changed = impl_with(lambda model: setattr(model.decoder.layers[1].norm2, "eps", 1e-6))
    with pytest.raises(AssertionError, match="torch.nn still reproduces the golden: our code changed"):
        compare(changed)
    with pytest.raises(AssertionError, match="differs"):
        whole(changed)


def test_a_change_in_torch_is_blamed_on_torch(monkeypatch):
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda norm, x: torch.layer_norm(x, x.shape[-1:]))
    for clause in (compare, clauses.test_the_stored_weights_give_both_translations_inside_torch):
        with pytest.raises(AssertionError, match="no longer reproduces the golden: torch changed.*written under"):
            clause(impl)


def test_a_wrong_translation_is_shown():
    deaf = impl_with(lambda model: model.encoder.register_forward_hook(lambda module, args, output: output * 0))
    with pytest.raises(AssertionError, match="our code changed.*gives '<bos>"):
        clauses.test_the_stored_weights_give_both_translations(deaf)


def test_a_model_that_learnt_nothing_fails():
    lazy = SimpleNamespace(**vars(impl) | {"train_demo": lambda *args: impl.train_demo(*args, steps=0)})
    with pytest.raises(AssertionError, match="gives '<bos>"):
        clauses.test_a_model_trained_from_scratch_gives_both_translations(lazy)


def test_another_table_fails():
    with pytest.raises(AssertionError, match="the table differs"):
        clauses.test_a_new_model_has_the_stored_table(impl_with(lambda model: model.position_encoding.pe.mul_(1.001)))


def test_a_quirk_that_is_gone_is_blamed_on_torch(monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    monkeypatch.setattr(torch.backends.mha, "set_fastpath_enabled", lambda enabled: None)
    with pytest.raises(AssertionError, match="torch changed, not this project"):
        quirks.test_a_finite_float_mask_on_the_fast_path(impl)


def test_the_writer_prints_what_changed(folder, monkeypatch, capsys):
    stored = {masking: golden.read(masking) for masking in golden.MASKINGS}
    monkeypatch.setattr(writer, "train", stored.get)
    tensors = load_file(folder / "none.safetensors")
    tensors["weights/generator.bias"] = tensors["weights/generator.bias"] * 2
    (folder / "none.safetensors").rename(folder / "aside")  # tensors may be mapped from the file
    (folder / "none.safetensors").write_bytes(save(tensors))
    writer.main()
    printed = capsys.readouterr().out
    assert "golden/none.safetensors: changed\n  weights/generator.bias: moved by 0.5" in printed
    assert "golden/padding.safetensors: unchanged" in printed
    compare(impl)


def test_the_writer_refuses_a_model_that_mistranslates(monkeypatch):
    monkeypatch.setattr(impl, "train_demo", lambda *args, model: model)
    with pytest.raises(SystemExit, match="Nothing written.*mistranslates"):
        writer.train("none")
