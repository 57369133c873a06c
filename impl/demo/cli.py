"""The `transformer-demo` command."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from .. import Dictionary, cn_dict, en_dict, inference, sentence_pair_demo, train_demo
from ..masks import Masking
from . import checkpoint
from .corpus import decode, read_pairs
from .errors import InputError
from .examples import prepare
from .progress import SAVE_EVERY, finish_run, open_run
from .rows import Separator
from .run import Recipe
from .text import clean
from .translating import translate_all

LINES_AT_ONCE = 1024

Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the first weights, the batches and dropout.")]
Device = Annotated[str, Option(help="A torch device, such as cpu or cuda.")]

app = typer.Typer(help="Train and run a hand-written Transformer.", add_completion=False, no_args_is_help=True)


@app.callback()
def write_utf8() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # like the input, whatever the locale


@app.command()
def demo(
    masking: Annotated[Masking, Option(help="Which of the tutorial's masks to use.")] = "none",
    seed: Seed = 0,
    plot: Annotated[Path | None, Option(metavar="DIR", help="Draw attention maps, masks and positions here.")] = None,
) -> None:
    """Train on the tutorial's two sentences and translate them."""
    with _reporting_errors():
        if plot and not find_spec("matplotlib"):
            raise InputError("--plot needs matplotlib: pip install matplotlib")
        model = train_demo(seed, masking)
        for source, _ in sentence_pair_demo:
            inference.translate(model, source, Dictionary(en_dict), Dictionary(cn_dict), masking=masking)
        if plot:
            from . import plots  # matplotlib is optional

            if not (font := plots.chinese_font()):
                _say(
                    f"No Chinese font found, so Chinese words appear as their ids. Install {plots.CHINESE_FONTS[0]}"
                    " (on Debian and Ubuntu, the package fonts-noto-cjk)."
                )
            for path in plots.draw(model, masking, plot, font):
                _say(f"Wrote {path}")


@app.command()
def train(
    pairs: Annotated[Path, Argument(help="Text, tab-separated or .csv: source, then target.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the checkpoint goes.")],
    test: Annotated[Path | None, Option(metavar="FILE", help="Pairs on which to print BLEU and chrF.")] = None,
    header: Annotated[bool, Option("--header", help="Skip the first row of each file.")] = False,
    swap: Annotated[bool, Option("--swap", help="Translate from the second column to the first.")] = False,
    columns: Annotated[str | None, Option(metavar="S,T", help="The source's and the target's column, from 1.")] = None,
    encoding: Annotated[str, Option(help="Of both files, such as gbk or utf-16.")] = "utf-8",
    separator: Annotated[Separator | None, Option(help="By default tab, and in a .csv whichever it has.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start anew, replacing the checkpoint in DIR.")] = False,
    steps: Annotated[int, Option(min=1, max=10**9, help="Optimiser steps.")] = Recipe.steps,
    width: Annotated[int, Option(min=4, max=2048, help="Size of a word vector, a multiple of 4.")] = Recipe.width,
    layers: Annotated[int, Option(min=1, max=12, help="Layers in each stack.")] = Recipe.layers,
    vocabulary: Annotated[int, Option(min=1, help="Most distinct tokens on each side.")] = Recipe.vocabulary,
    max_length: Annotated[int, Option(min=1, max=2048, help="Most tokens in a sentence.")] = Recipe.max_length,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = SAVE_EVERY,
    seed: Seed = Recipe.seed,
    device: Device = "cpu",
) -> None:
    """Train a translator on sentence pairs. After an interruption, the same command resumes."""
    with _reporting_errors():
        if width % Recipe.heads:
            raise InputError(f"--width is {width}, expected a multiple of {Recipe.heads}")
        if test and not find_spec("sacrebleu"):
            raise InputError("--test needs sacrebleu: pip install sacrebleu")
        where = _device(device)
        chosen = None if columns is None else _columns(columns)
        read = partial(read_pairs, header=header, swap=swap, columns=chosen, encoding=encoding, separator=separator)
        rows = read(pairs)
        examples = prepare(rows, max_length)
        test_pairs = read(test) if test else []  # a bad file fails before training
        _say(f"First pair: {rows[0].source:.60} -> {rows[0].target:.60}")  # shows a header or swapped columns
        _say(f"{len(examples.training)} pairs for training, {len(examples.validation)} for validation.")
        if examples.too_long:
            _say(f"Left out, over --max-length {max_length}: {_count(examples.too_long)}.")
        recipe = Recipe(seed, steps, width, layers, vocabulary, max_length)
        run = open_run(out, recipe, examples, overwrite=overwrite)
        run.model.to(where)
        finish_run(run, out, examples, save_every)
        _say(f"The model is in {out}.")
        if test_pairs:
            from .scores import score  # sacrebleu is optional

            texts = [translation.text for translation in translate_all(run, [pair.source for pair in test_pairs])]
            if empty := [pair.line for pair, text in zip(test_pairs, texts, strict=True) if not text]:
                _say(f"Scored with an empty translation: {_count(empty)}.")
            bleu, chrf, tokenizer = score(texts, [pair.target for pair in test_pairs])
            typer.echo(f"BLEU {bleu:.1f}  chrF {chrf:.1f}  ({len(texts)} pairs, sacrebleu tokenizer {tokenizer})")


@app.command()
def translate(
    model: Annotated[Path, Option(metavar="DIR", help="The --out of a training run.")],
    sentences: Annotated[list[str] | None, Argument(help="Without any, the lines of standard input.")] = None,
    device: Device = "cpu",
) -> None:
    """Print one line of translation for each sentence. Warnings go to standard error."""
    with _reporting_errors():
        run = checkpoint.load(model)
        run.model.to(_device(device))
        if run.step < run.recipe.steps:
            _say(f"This model has trained for only {run.step} of its {run.recipe.steps} steps.")
        lines = iter(sentences or _standard_input())
        number = 0
        while chunk := list(islice(lines, 1 if not sentences and sys.stdin.isatty() else LINES_AT_ONCE)):
            for text, warnings in translate_all(run, chunk):
                number += 1
                for warning in warnings:
                    _say(f"line {number}: {warning}")
                typer.echo(clean(text))


def _standard_input() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, start=1):
        yield decode(line, "standard input", number)


def _columns(text: str) -> tuple[int, int]:
    match = re.fullmatch(r" *([1-9][0-9]{0,3}) *, *([1-9][0-9]{0,3}) *", text)
    if not match or match[1] == match[2]:
        raise InputError(f"--columns is {text}, expected two different columns counted from 1, such as 2,4")
    return int(match[1]), int(match[2])


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # which of them depends on the backend
        raise InputError(f"--device {name} cannot be used: {error!s:.200}") from None
    return torch.device(name)


def _count(lines: Sequence[int]) -> str:
    listed = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
    return f"1 pair (line {listed})" if len(lines) == 1 else f"{len(lines)} pairs (lines {listed})"


def _say(message: str) -> None:
    """To standard error, with any control character in a file name spelled out."""
    typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message), err=True)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # `| head`, which Typer ends quietly
        raise
    except (InputError, OSError) as error:
        _say(f"Error: {error}")
        raise typer.Exit(2) from None
