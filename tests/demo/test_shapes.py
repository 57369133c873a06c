"""The shapes in `impl`'s signatures are true: a copy of the package runs with beartype checking every call."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from jaxtyping import TypeCheckError, install_import_hook

from transformer_spec import impl


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """Being a copy under another name, it also shows that a learner can take `impl/` out whole."""
    folder = tmp_path_factory.mktemp("copy")
    shutil.copytree(Path(impl.__file__).parent, folder / "checked", ignore=shutil.ignore_patterns("__pycache__"))
    with pytest.MonkeyPatch.context() as patch, install_import_hook("checked", "beartype.beartype"):
        patch.syspath_prepend(folder)
        yield importlib.import_module("checked")
    for name in [name for name in sys.modules if name.partition(".")[0] == "checked"]:
        del sys.modules[name]


SRC, TGT = torch.tensor([[0, 3, 4, 5, 6, 1]] * 3), torch.tensor([[0, 3, 4, 1, 2]] * 3)


@pytest.mark.parametrize("masking", impl.MASKINGS)
def test_the_tutorials_shapes_hold(checked, masking):
    model = checked.train_demo(0, masking, model=checked.Transformer(15, 18, 7, 10, 2, 1, 1, 9), steps=1)
    src = checked.transform_words_to_tensor(["<bos>", "i", "<eos>"], checked.Dictionary(checked.en_dict))
    assert (
        checked.infer_with_transformer(model, src, checked.Dictionary(checked.cn_dict), masking=masking)[0] == "<bos>"
    )
    maps = checked.attention_maps(model, src, src[:, :7], memory_mask=torch.zeros(7, 8))
    assert maps["decoder.layers.0.multihead_attn"].shape == (1, 2, 7, 8)


@pytest.mark.parametrize("fused", [False, True])
def test_the_translators_shapes_hold(checked, fused):
    model = checked.Translator(11, 13, 8, 2, 1, 9, fused=fused)
    assert checked.translation_loss(model, SRC, TGT).shape == ()
    cache, memory = checked.Cache(), model.encode(SRC)
    assert [model.decode(SRC, TGT[:, :n], memory, cache).shape for n in (1, 5)] == [(3, 1, 13), (3, 4, 13)]
    assert checked.greedy_decode(model, SRC, 2).shape == (3, 2)


def test_a_wrong_shape_is_noticed(checked):
    with pytest.raises(TypeCheckError):
        checked.get_padding_mask(SRC[0])
