"""BLEU and chrF, from sacrebleu."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from .text import HAN, UNSPACED


class Scores(NamedTuple):
    bleu: float
    chrf: float
    tokenizer: str


def score(translations: Sequence[str], references: Sequence[str]) -> Scores:
    tokenizer = _tokenizer("".join(references))
    bleu = BLEU(tokenize=tokenizer).corpus_score(translations, [references])
    return Scores(bleu.score, CHRF().corpus_score(translations, [references]).score, tokenizer)


def _tokenizer(text: str) -> str:
    """sacrebleu's default splits at spaces, which would make a whole Chinese sentence one word."""
    for name, script in (("zh", HAN), ("char", UNSPACED)):
        if 2 * len(re.findall(f"[{script}]", text)) > len(text):
            return name
    return "13a"
