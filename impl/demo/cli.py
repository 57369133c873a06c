"""The `transformer-demo` command."""

from typing import Annotated

import typer

from .. import Dictionary, cn_dict, en_dict, sentence_pair_demo, train_demo, translate
from ..masks import Masking

app = typer.Typer(add_completion=False, no_args_is_help=True)


@app.callback()
def main() -> None:
    """Train and run a Transformer that is written out by hand."""


@app.command()
def demo(
    masking: Annotated[Masking, typer.Option(help="Which of the tutorial's masks to use.")] = "none",
    seed: int = 0,
) -> None:
    """Train on the tutorial's two sentences and translate them."""
    model = train_demo(seed, masking)
    for source, _ in sentence_pair_demo:
        translate(model, source, Dictionary(en_dict), Dictionary(cn_dict), masking=masking)
