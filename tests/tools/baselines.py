"""Verify the whole catalogue against baselines recorded from `impl`.

    PYTHONPATH=tests python -m tools.baselines [NAME or TAG ...]

Exits 1 if a correct rewrite fails, or if an intrinsic fault passes and could have been seen.
"""

import functools
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from catalogue import BASE, FAULTS, REWRITES
from transformer_spec import impl
from transformer_spec.comparing.gate import recording, verification
from transformer_spec.comparing.result import Unusable


def build(entry, kind):
    if kind != "translator":
        return entry.module(kind)
    shape = entry.shape
    return entry.package.Translator(15, 18, shape.width, shape.heads, shape.depth, shape.hidden)


def stock(kind, entry=BASE):
    """`impl`'s own module, in the entry's sizes."""
    plain = replace(BASE, shape=entry.shape, sizes=entry.sizes)
    vars(plain)["package"] = impl
    return build(plain, kind)


class Baselines:
    """One for each kind and size, recorded when it is first needed."""

    def __init__(self, root):
        self.root = Path(root)

    def folder(self, kind, entry=BASE):
        folder = self.root / f"{kind}-{entry.shape.width}-{entry.sizes.length}"
        if not folder.exists():
            recording(stock(kind, entry), folder, False, {})
        return folder

    def verify(self, entry, kind=None):
        kind = kind or entry.kind
        return verification(build(entry, kind), self.folder(kind, entry), {})


def is_inert(entry):
    """Whether a translator's fault leaves the outputs and gradients of `forward` alone, as one in its cache does."""
    modules, results = (stock("translator").eval(), build(entry, "translator").eval()), []
    modules[1].load_state_dict(modules[0].state_dict())
    for module in modules:
        output = module(torch.arange(21).view(3, 7) % 15, torch.arange(15).view(3, 5))
        results.append([output, *torch.autograd.grad(output.square().sum(), list(module.parameters()))])
    return all(map(functools.partial(torch.allclose, atol=1e-4), *results))


def judge(baselines, entry, kind):
    try:
        result = baselines.verify(entry, kind)
    except Unusable as error:
        return "unusable", str(error)
    return "changed" if result.changed else "same", " | ".join(f"{label}: {text}" for label, text in result.rows)


def main(names):
    runs = [(entry, kind) for entry in REWRITES for kind in (entry.kind, "model")]
    runs += [(entry, entry.kind) for entry in FAULTS if entry.kind]
    runs += [(entry, "translator") for entry in FAULTS if entry.package.Translator is not impl.Translator]
    tally, missed = Counter(), []
    with tempfile.TemporaryDirectory() as root:
        verdict_of = functools.partial(judge, Baselines(root))
        for entry, kind in (run for run in runs if not names or run[0].name in names or run[0].tag in names):
            verdict, detail = verdict_of(entry, kind)
            if (kind, verdict) == ("translator", "same") and is_inert(entry):
                verdict = "inert"
            tally[entry.tag or "rewrite", verdict] += 1
            print(f"{verdict:9}{entry.tag or 'rewrite':10}{entry.name} ({kind}) {detail!a}", flush=True)
            if verdict not in {None: ["same"], "intrinsic": ["changed", "inert"]}.get(entry.tag, [verdict]):
                missed.append(entry.name)
    for (tag, verdict), number in sorted(tally.items()):
        print(f"{tag}: {number} {verdict}")
    print(f"Missed: {', '.join(missed) or 'none'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
