"""What a setting means, by its name: the spellings of `sizes`, and those that only a bare path needs.

They stand apart because `file.py:EXPR` must go on building what its baselines were recorded from.
"""

import functools
import re
from typing import Any

from . import sizes
from .sizes import COUNT, HIDDEN, INNER, SIZE

SPELLINGS = {  # in lower case, without underscores. The first that matches
    "key heads": f"{COUNT}(kv|keyvalue|key|local)(heads?|groups)|kvnheads|{COUNT}querygroups|heads?kv",
    "heads": f"{COUNT}(q|query)heads?|heads?(number|cnt)|multihead",
    "head width": f"(d|dim|size)perhead|(attn|attention)head{SIZE}|(qk|k|v|kv)(dim|size)|dhead{SIZE}?",
    "width": f"{HIDDEN}state{SIZE}|(d|dim)emb(ed)?(dim)?|(trans|transformer|state){SIZE}|(n|num)(units|features|dim)",
    "inner": f"(d|dim)?(innerhid|ffn?hidden|ffn?inner|ffwd|fwd|pwff|expand)({SIZE})?|(moe|shared){INNER}{SIZE}",
    "layers": f"{COUNT}(encoders|decoders|stacks?)|(layers?|blocks?)(num|number)|nlayer|nlay",
    "length": "max(imum)?(seq)?(tokens|steps|positions?|poslen|size)|(n|num)steps|context(window)?|ctx(size)?|maxtime",
    "vocabulary": f"(padded)?voc(ab|abulary){SIZE}?|(n|num)(letters|chars|symbols)|(token|word|dict|dictionary){SIZE}",
    "classes": f"(class|label)(es|s)?(num|count|{SIZE})",
    "token": r"\w*(bos|eos|sos|unk|cls|sep|start|end|mask)(token)?(id|idx|index)|(bos|eos|sos|unk)(token)?",
    "pad": r"\w*pad(ding)?(token)?(id|idx|index|value)|pad(token)?",
    "experts": f"{COUNT}(local|routed)?experts?",
    "chosen experts": f"{COUNT}(expertspertok(en)?|activatedexperts|activeexperts)|(moe)?topk",
    "period": r"\w*(every|everyn|interval|freq|period|windowpattern|sparsestep)|firstkdense\w*|(n|num)denselayers",
    "window": f"(sliding|local|attn|attention)?window{SIZE}?",
    "image": f"(img|image|im)({SIZE}|res|resolution)|inputresolution",
    "patch": f"patch({SIZE}|res)",
    "colours": "(in|input|img|image|n|num)(chans?|channels?|ch|c)",
    "base": "(rope|rotary)?(theta|base)(freq)?",
}
QUALIFIER = re.compile(
    r"(?:^|_)(enc|dec|encoder|decoder|src|source|tgt|trg|target|audio|text|vision|transformer|model|gpt|bert|"
    r"default|attn|attention|en|de|fr|zh|cn)(?=_|$)"
)
USUAL: dict[str, Any] = sizes.FIXED | {  # for a setting that has no value
    "width": 56,
    "edge": 56,
    "hidden": 56,
    "heads": 4,
    "pad": 0,
    "token": 1,
    "experts": 5,
    "chosen experts": 2,
    "window": 6,
    "image": 12,
    "patch": 4,
    "colours": 3,
    "base": 10_000.0,
}


@functools.cache
def meaning(name: str) -> str | None:
    """`ENC_HEADS` and `n_audio_head` mean what `heads` and `n_head` do."""
    return _spelt(name.lower()) or _spelt(QUALIFIER.sub("", name.lower()))


def stand_in(name: str) -> object:
    """For a global that could not be computed, such as the size of a vocabulary that is read from data."""
    return USUAL.get(meaning(name) or "") if len(name) > 1 else None


def _spelt(name: str) -> str | None:
    plain = name.replace("_", "")
    return sizes.meaning(name) or next((each for each, form in SPELLINGS.items() if re.fullmatch(form, plain)), None)
