"""Pictures of what the tutorial's model does: its attention maps, both masks and the positional table."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from torch import Tensor

from ..dictionary import Dictionary, transform_words_to_tensor
from ..maps import attention_maps
from ..masks import Masking, get_padding_mask, get_upper_triangular, masks_for
from ..sentences import cn_dict, en_dict, sentence_pair_demo
from ..transformer import Transformer

CHINESE_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Source Han Sans SC",
    "WenQuanYi Micro Hei",
    "WenQuanYi Zen Hei",
    "PingFang SC",
    "Hiragino Sans GB",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "SimHei",
)


def chinese_font() -> str | None:
    manager = font_manager.fontManager
    # matplotlib lists the fonts once and for all, and would miss one that was installed since.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(RuntimeError, OSError):  # a font that it cannot read
            manager.addfont(path)
    return next((name for name in CHINESE_FONTS if name in manager.get_font_names()), None)


def draw(model: Transformer, masking: Masking, directory: Path, font: str | None) -> list[Path]:
    """Write the pictures. Without a Chinese `font`, a Chinese word is labelled with its id."""
    english, chinese = Dictionary(en_dict), Dictionary(cn_dict)
    target_labels = {i: word if font or word.isascii() else f"#{i}" for word, i in cn_dict.items()}
    directory.mkdir(parents=True, exist_ok=True)
    with rc_context({"font.family": ["DejaVu Sans", *filter(None, [font])]}):
        figures = {}
        for number, (source, target) in enumerate(sentence_pair_demo, start=1):
            src = transform_words_to_tensor(source, english)
            tgt = transform_words_to_tensor(target[:-1], chinese)  # the last step, which predicts <eos>
            src_words, tgt_words = (
                [english.i2w[i] for i in src[0].tolist()],
                [target_labels[i] for i in tgt[0].tolist()],
            )
            maps = attention_maps(model, src, tgt, **masks_for(masking, src, tgt))
            figures[f"attention-{number}"] = attention_figure(maps, src_words, tgt_words)
            if number == 1:  # the sentence that has padding
                figures["masks"] = masks_figure(get_padding_mask(src), src_words, tgt_words)
        figures["positions"] = positions_figure(model.position_encoding.pe[:50, 0])
        paths = {directory / f"{name}.png": figure for name, figure in figures.items()}
        for path, figure in paths.items():
            figure.savefig(path)
    return sorted(paths)


def attention_figure(maps: dict[str, Tensor], src_words: Sequence[str], tgt_words: Sequence[str]) -> Figure:
    """One row for each head, one column for each attention."""
    heads = next(iter(maps.values())).size(1)
    figure = Figure(figsize=(3 * len(maps), 3.1 * heads), layout="constrained")
    grid = figure.subplots(heads, len(maps), squeeze=False)
    for column, (name, weights) in enumerate(maps.items()):
        stack, _, layer, attention = name.split(".")
        kind = "self" if attention == "self_attn" else "cross"
        queries = src_words if stack == "encoder" else tgt_words
        for head in range(heads):
            title = f"{stack} {int(layer) + 1}, {kind}, head {head + 1}"
            image = _panel(
                grid[head, column], title, weights[0, head], queries, queries if kind == "self" else src_words
            )
    figure.colorbar(image, ax=grid, label="attention weight", pad=0.01)
    figure.suptitle("Each row is a query, and shares a weight of 1 among the keys in the columns")
    return figure


def masks_figure(padding: Tensor, src_words: Sequence[str], tgt_words: Sequence[str]) -> Figure:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    _panel(left, "key_padding_mask: no query sees a <pad>", padding.expand(len(tgt_words), -1), tgt_words, src_words)
    _panel(right, "attn_mask: no query sees a later key", get_upper_triangular(len(tgt_words)), tgt_words, tgt_words)
    figure.suptitle("Dark cells are blocked (rows are queries, columns are keys)")
    return figure


def positions_figure(table: Tensor) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(table.T.numpy(), cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    axes.set(title="The positional table: sines in even channels, cosines in odd", xlabel="position", ylabel="channel")
    figure.colorbar(image)
    return figure


def _panel(axes: Axes, title: str, values: Tensor, queries: Sequence[str], keys: Sequence[str]) -> AxesImage:
    axes.set_title(title, fontsize=10)
    axes.set_xticks(range(len(keys)), keys, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(queries)), queries)
    return axes.imshow(values.float().numpy(), cmap="Blues", vmin=0, vmax=1)
