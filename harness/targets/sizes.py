"""Small values for a constructor's arguments, read from their names. They all differ, so no axis hides another."""

import re
from collections.abc import Mapping
from inspect import Parameter

# Names are compared in lower case, without underscores.
COUNT = "(n|num|nb|numberof|numof)?"
SIZE = "(dim|dims|dimension|size|width|len|length|channels|features|units)"
MODEL = "(model|(word|token)?(emb|embd|embed|embedding)s?)"
INNER = "(ff|ffn|feedforward|mlp|inner|intermediate|pf|fc|filter)"
HIDDEN = "(hid|hidden|hiddens)"
SOURCE, TARGET = "(src|source|enc|encoder|input|inp)", "(tgt|trg|target|dec|decoder|output|out)"
SIDE = f"({SOURCE}|{TARGET})?"
SPELLINGS = {  # the first that matches
    None: f"{MODEL}|{INNER}",  # with no word for a size, as likely to be a module
    "vocabulary": f"{COUNT}{SOURCE}?voc(ab|abulary)?{SIZE}?|(n|num)(tokens?|words|embeddings)|vocab(size)?{SOURCE}",
    "width": f"(d|dim|n|num)?{MODEL}{SIZE}?|dwordvec|d|dim|size|width|features|channels|nfeat|nstate|ninp|emsize"
    f"|feature{SIZE}|normalizedshape",
    "edge": f"(in|input|out|output|query|key|value){SIZE}|d(im)?(in|input|out|output)",
    "hidden": f"(d|dim|n|num)?{HIDDEN}{SIZE}?",
    "heads": f"{COUNT}(attention|attn|att)?heads?(num|count)?|h|nh",
    "head width": f"(d|dim)(k|q|v|kv|qk|key|value|head)|head{SIZE}|dh",
    "inner": f"(d|dim|n)?{INNER}(num)?{HIDDEN}?{SIZE}?|hidden{INNER}{SIZE}?",
    "expansion": f"({INNER}|forward)?(expansion|ratio|mult|expansionfactor)",
    "layers": f"{COUNT}{SIDE}(hidden)?(layers|blocks|blks)|(n|num){SIDE}(layer|block)|layer(num|count)|depth|n|nx",
    "target vocabulary": f"{COUNT}{TARGET}voc(ab|abulary)?{SIZE}?|vocab(size)?{TARGET}",
    "classes": "(n|num)(class|classes|labels)",
    "length": f"{SIDE}(max|maximum)?{SIDE}(seq|sequence|context|ctx|sent|sentence)?(len|length)"
    f"|{SIDE}(block|context|seq|sequence)size"
    "|(n|num|max)(ctx|seq|pos|positions?)|max(imum)?position(embeddings|encoding)",
    "dropout": r"\w*(dropout|pdrop)(p|prob|rate|ratio|probability)?|(attn|proj)?drop(p|prob|rate)?|p|rate",
    "pad": f"{SIDE}pad(ding)?(token)?(id|idx|index)",
    "eps": "(layernorm|norm|ln)?(eps|epsilon)",
    "device": "device",
}
FIXED = {
    "inner": 80,
    "expansion": 3,
    "layers": 2,
    "vocabulary": 53,
    "target vocabulary": 59,
    "classes": 11,
    "length": 64,
    "dropout": 0.1,
    "eps": 1e-5,
    "device": "cpu",
}
HEADS = (4, 2, 3, 5, 1)  # the first that divides the width
HEAD_WIDTH = 14  # even, for sines and cosines; not a square, so that its root is no other size


def meaning(name: str) -> str | None:
    plain = name.lower().replace("_", "")
    return next((meant for meant, spelling in SPELLINGS.items() if re.fullmatch(spelling, plain)), None)


def required(parameters: Mapping[str, Parameter]) -> list[str]:
    starred = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return [name for name, each in parameters.items() if each.default is each.empty and each.kind not in starred]


def guess(
    parameters: Mapping[str, Parameter], heads: int | None = None, pad_id: int | None = None
) -> dict[str, object]:
    """A value for each required argument, or `...` where its name does not say. Defaults are kept, and fitted to."""
    meanings = {name: meaning(name) for name in parameters}
    present = set(meanings.values())
    # hidden_size is the feed-forward's size beside d_model, and otherwise the model's width.
    hidden = "inner" if "width" in present and "inner" not in present else "width"
    meanings = {name: hidden if meant == "hidden" else meant for name, meant in meanings.items()}
    given = {meanings[name]: each.default for name, each in parameters.items() if type(each.default) is int}
    head_width = given.get("head width") or HEAD_WIDTH
    heads = given.get("heads") or heads or next(count for count in HEADS if given.get("width", 0) % count == 0)
    width = given.get("width") or heads * head_width
    values = FIXED | {"width": width, "edge": width, "heads": heads, "head width": width // heads, "pad": pad_id or 0}
    return {name: values.get(meanings[name] or "", ...) for name in required(parameters)}
