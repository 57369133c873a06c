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
    "head width": "d(queries|keys|values)|(d|dim|size)perhead|"
    f"(attn|attention)head{SIZE}|(qk|k|v|kv)(dim|size)|dhead{SIZE}?|querypreattnscalar",
    "width": f"{HIDDEN}state{SIZE}|(d|dim)emb(ed)?(dim)?|(trans|transformer|state){SIZE}|(n|num)(units|dim)",
    "inner": f"(d|dim)?(inter|innerhid|ffn?hidden|ffn?inner|ffwd|fwd|pwff)({SIZE})?|(moe|shared){INNER}{SIZE}",
    "layers": f"{COUNT}(encoders|decoders|stacks?)|(layers?|blocks?)(num|number)|nlayer|nlay",
    "length": "max(imum)?(seq)?(positions?|poslen)|(n|num)steps|context(window)?|ctx(size)?|maxtime",
    "vocabulary": f"(padded)?voc(ab|abulary){SIZE}?|(n|num)(letters|chars|symbols)|(token|word|dict|dictionary){SIZE}",
    "classes": f"(class|label)(es|s)?(num|count|{SIZE})",
    "token": r"\w*(bos|eos|sos|unk|cls|sep|start|end|mask)(token)?(id|idx|index)|(bos|eos|sos|unk)(token)?",
    "pad": r"\w*pad(ding)?(token)?(id|idx|index|value)|pad(token)?",
    "experts": f"{COUNT}(local|routed)?exp(erts?)?",
    "chosen experts": f"{COUNT}(experts?pertok(en)?|activatedexperts|activeexperts)|(moe)?topk",
    "period": r"\w*(every|everyn|interval|freq|period|windowpattern|sparsestep)|firstkdense\w*|(n|num)denselayers",
    "window": f"(sliding|local|attn|attention)?window{SIZE}?",
    "image": f"(img|image|im)({SIZE}|res|resolution)|inputresolution",
    "patch": f"patch({SIZE}|res)",
    "colours": "(in|input|img|image|n|num)(chans?|channels?|ch|c)",
    "batch": "(max)?batch(size)?",
    "index": "(layer|block)(id|idx|index)|rank",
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
    "batch": 16,
    "index": 0,
    "base": 10_000.0,
}


@functools.cache
def meaning(name: str) -> str | None:
    """`ENC_LAYERS`, `n_audio_head` and `lm_vocab_size` mean what `layers`, `n_head` and `vocab_size` do."""
    words = name.lower().split("_")
    endings = ["_".join(words[start:]) for start in range(1, len(words)) if words[0] not in ("use", "is")]
    telling = [each for each in endings if "_" in each or each in ("eps", "theta", "heads", "device")]
    forms = name.lower(), QUALIFIER.sub("", name.lower()), *telling
    return next(filter(None, map(_spelt, forms)), None)


def stand_in(name: str) -> object:
    """For a global that could not be computed, such as the size of a vocabulary that is read from data."""
    return USUAL.get(meaning(name) or "") if len(name) > 1 else None


def _spelt(name: str) -> str | None:
    plain = name.replace("_", "")
    return sizes.meaning(name) or next((each for each, form in SPELLINGS.items() if re.fullmatch(form, plain)), None)
