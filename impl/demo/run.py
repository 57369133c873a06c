"""A run: the recipe, the two dictionaries, the model and how far its training has come."""

from dataclasses import dataclass, field

from torch import Tensor

from ..dictionary import Dictionary
from ..translator import Translator


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    steps: int = 6400
    width: int = 128
    layers: int = 2
    vocabulary: int = 4000  # tokens on each side; a cap keeps the time of a step independent of the corpus
    max_length: int = 100  # tokens in a sentence, without markers
    heads: int = 4
    dropout: float = 0.05
    batch_tokens: int = 500
    learning_rate: float = 2.5e-3
    weight_decay: float = 0.1
    label_smoothing: float = 0.1


@dataclass
class Run:
    recipe: Recipe
    corpus_digest: str
    src_dict: Dictionary
    tgt_dict: Dictionary
    model: Translator
    step: int = 0
    optimizer_state: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # by parameter; empty once finished


def new_model(recipe: Recipe, src_dict: Dictionary, tgt_dict: Dictionary) -> Translator:
    sizes = len(src_dict), len(tgt_dict), recipe.width, recipe.heads, recipe.layers, 4 * recipe.width
    return Translator(*sizes, recipe.dropout)
