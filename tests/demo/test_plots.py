"""`transformer-demo demo` and its pictures."""

import pytest
import torch
from matplotlib import font_manager
from matplotlib.figure import Figure
from typer.testing import CliRunner

from transformer_spec import impl
from transformer_spec.impl.demo import cli, plots


@pytest.mark.filterwarnings("error:Glyph")
def test_the_demo_translates_and_draws_even_without_a_chinese_font(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "CHINESE_FONTS", ("No Such Font",))
    result = CliRunner().invoke(cli.app, ["demo", "--plot", str(tmp_path / "new")], catch_exceptions=False)
    assert result.stdout.splitlines()[1::2] == [
        "After translate: ['<bos>', '我', '是', '钢铁', '侠', '<eos>']",
        "After translate: ['<bos>', '我', '爱', '你', '三', '千', '遍', '<eos>']",
    ]
    assert "Install No Such Font" in result.stderr
    assert {path.name: path.read_bytes()[:4] for path in (tmp_path / "new").iterdir()} == {
        f"{name}.png": b"\x89PNG" for name in ("attention-1", "attention-2", "masks", "positions")
    }


def test_the_pictures_show_the_models_weights_under_their_words(tmp_path, monkeypatch):
    figures = {}
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.update({path.stem: figure}))
    model = impl.Transformer(15, 18, 8, 4, 2, 1, 1, 4)
    plots.draw(model, "padding", tmp_path, "DejaVu Serif")
    [axes] = [axes for axes in figures["attention-1"].axes if axes.get_title() == "decoder 1, cross, head 2"]
    assert [label.get_text() for label in axes.get_xticklabels()][1:5] == ["i", "am", "iron", "man"]
    assert [label.get_text() for label in axes.get_yticklabels()][1:5] == ["我", "是", "钢铁", "侠"]
    assert "DejaVu Serif" in axes.get_yticklabels()[1].get_fontfamily()
    src, tgt = torch.tensor([[0, 3, 5, 13, 14, 1, 2, 2]]), torch.tensor([[0, 8, 3, 17, 12, 2, 2, 2]])
    maps = impl.attention_maps(model, src, tgt, **impl.masks_for("padding", src, tgt))
    assert axes.images[0].get_array().tolist() == maps["decoder.layers.0.multihead_attn"][0, 1].tolist()
    padding, triangle = (axes.images[0].get_array().tolist() for axes in figures["masks"].axes)
    assert (padding, triangle) == ([[0] * 6 + [1] * 2] * 8, impl.get_upper_triangular(8).tolist())


def test_a_font_installed_after_matplotlib_listed_them_is_found(tmp_path, monkeypatch):
    manager = font_manager.fontManager
    installed = next(font.fname for font in manager.ttflist if font.name == "DejaVu Serif")
    (tmp_path / "broken.ttf").write_text("not a font")
    monkeypatch.setattr(manager, "ttflist", [])
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [installed, str(tmp_path / "broken.ttf")])
    monkeypatch.setattr(plots, "CHINESE_FONTS", ("No Such Font", "DejaVu Serif"))
    assert plots.chinese_font() == "DejaVu Serif"


def test_plotting_without_matplotlib_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "find_spec", lambda name: None)
    result = CliRunner().invoke(cli.app, ["demo", "--plot", str(tmp_path)])
    assert (result.exit_code, result.stderr) == (2, "Error: --plot needs matplotlib: pip install matplotlib\n")
