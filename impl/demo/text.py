"""Sentences to tokens and back: a word at a time, or a character at a time in scripts that have no spaces."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable

from ..dictionary import MARKERS, Dictionary

HAN = "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
UNSPACED = HAN + "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\uff66-\uff9f"  # Thai to Khmer, and kana
# \w leaves out combining marks, which would cut a Hindi word at every vowel.
_MARKS = "".join(mark for mark in map(chr, range(0x300, 0x2000)) if unicodedata.category(mark).startswith("M"))
_LETTER = rf"[^\W{UNSPACED}]"
_TOKEN = re.compile(rf" ?(?:(?:{_LETTER}[{_MARKS}]*)+|\S[{_MARKS}]*)")
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
_SPACES = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")  # control characters too, so that none can reach a terminal


def clean(sentence: str) -> str:
    """One spelling for text that looks the same."""
    return _SPACES.sub(" ", _INVISIBLE.sub("", unicodedata.normalize("NFC", sentence))).strip()


def target_tokens(sentence: str) -> list[str]:
    """A token keeps its case and the space before it, so `join` gives the sentence back."""
    sentence = clean(sentence)
    if re.match(_LETTER, sentence):
        sentence = " " + sentence  # a first word is the same token as anywhere else
    return [sys.intern(token) for token in _TOKEN.findall(sentence)]


def source_tokens(sentence: str) -> list[str]:
    """A source is never written out again, so its case and spacing can go."""
    return [sys.intern(token.lstrip()) for token in _TOKEN.findall(clean(sentence).lower().replace("’", "'"))]


def join(tokens: Iterable[str]) -> str:
    return "".join(" <unk>" if token == "<unk>" else token for token in tokens).strip()


def commonest(sentences: Iterable[list[str]], size: int) -> Dictionary:
    """A dictionary of the markers, `<unk>` and the `size` most frequent tokens."""
    counts = Counter(token for tokens in sentences for token in tokens)
    return numbered([*MARKERS, "<unk>", *(token for token, _ in counts.most_common(size))])


def numbered(tokens: Iterable[str]) -> Dictionary:
    return Dictionary({token: i for i, token in enumerate(tokens)})
