"""The tutorial's two dictionaries and two sentence pairs (§2.1)."""

from .dictionary import MARKERS


def _numbered(words: str) -> dict[str, int]:
    return {word: i for i, word in enumerate([*MARKERS, *words.split()])}


def _sentence(words: str) -> tuple[str, ...]:
    return ("<bos>", *words.split(), "<eos>")


cn_dict = _numbered("是 千 你 万 在 我 人 三 一 侠 遍 二 爱 好 钢铁")
en_dict = _numbered("i three am love you he times is thousand hello iron man")

sentence_pair_demo = [
    [_sentence("i am iron man"), _sentence("我 是 钢铁 侠")],
    [_sentence("i love you three thousand times"), _sentence("我 爱 你 三 千 遍")],
]
