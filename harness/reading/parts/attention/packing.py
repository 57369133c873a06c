"""Which rows of which projections are the queries', the keys' and the values', perhaps behind a latent."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.causes import Cause, design
from ....core.formula import Norm, Step, Weights, project, within
from ....core.weights import Slot
from ....tracing.graph import piece
from ..norm.read import read_inner_norm
from ..part import Deviation, Found, Unknown
from ..projection import Projection
from ..slots import vector_slot
from .cut import AttentionCut, Latent
from .qk_norm import WORDS

LATENT = design("attention.latent", "Attention projects through a narrow latent: {one for the keys and values}.")
OTHER_SHAPE = Cause(
    "attention.other-shape",
    "The attention {has other projections than four square ones}.",
    "torch.nn's has four square projections, so the module is compared with the formula instead.",
    "Nothing to change.",
    "variant",
    local=True,
)
ONE_HEAD = Cause(
    "attention.heads-share-weights",
    "One head-sized projection serves every head.",
    "Each head should have its own projections, which read the whole input.",
    "Project with nn.Linear(width, width) and split afterwards, or build a new module for each head.",
    local=True,
)
UNPROJECTED = Cause(
    "attention.projection-missing",
    "The {queries, keys or values} enter attention without a projection.",
    "Queries, keys and values should each pass through their own Linear.",
    "Apply the projection, and use its result.",
    explains=("parameters.unused",),
    local=True,
)


@dataclass(frozen=True)
class ThroughLatent(Step):
    """The named projections read the latent and the input side by side, and hold zeros for what they do not use."""

    names: str
    norm: Norm | None

    def on_input(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        if name not in self.names:
            return x
        latent = project(x, weights, f"{self.names}_latent")
        return torch.cat(
            [self.norm(within(weights, f"{self.names}_latent_norm"), latent) if self.norm else latent, x], -1
        )


def feeding(cut: AttentionCut, features: Tensor) -> dict[Projection, tuple[Tensor, Tensor]]:
    """For each projection that gives some of these features: their places among them, and among its own."""
    features, starts = features.flatten(), accumulate((first.width for first in cut.firsts), initial=0)
    found = {}
    for first, start in zip(cut.firsts, starts, strict=False):
        places = ((features >= start) & (features < start + first.width)).nonzero()[:, 0]
        if len(places):
            found[first] = places, features[places] - start
    return found


def source_of(cut: AttentionCut, features: Tensor) -> Projection:
    """The projection that reads the attention's input, for these features."""
    firsts = [cut.latents[first].down if first in cut.latents else first for first in feeding(cut, features)]
    if not all(torch.equal(first.x, firsts[0].x) for first in firsts[1:]):
        raise Unknown("queries, keys or values that are made from several inputs")
    return firsts[0]


def read_packing(cut: AttentionCut, features: Mapping[str, Tensor], merged: Tensor) -> Found:
    """`features` holds those of q, k, v and any gate, and `merged` their order in the output projection's input."""
    out = cut.last.slots("out")
    if "out.weight" in out and not torch.equal(merged, torch.arange(len(merged))):
        out["out.weight"] = out["out.weight"].arranged(lambda index: index[:, merged])
    found = Found(slots=out)
    users: dict[object, tuple[Latent, str]] = {}
    for name, own in features.items():
        given = feeding(cut, own)
        found += Found(slots=_slots(cut, name, given))
        for latent in (cut.latents[first] for first in given if first in cut.latents):
            users[latent.down] = latent, users.get(latent.down, (latent, ""))[1] + name
    for latent, names in users.values():
        found += _read_latent(latent, names)
    return found + Found(list(_judged(cut, features, found.slots)))


def _slots(cut: AttentionCut, name: str, given: Mapping[Projection, tuple[Tensor, Tensor]]) -> dict[str, Slot]:
    order = torch.cat([places for places, _ in given.values()]).argsort()
    rank = next((first.rows.shape[-1] for first in given if first in cut.latents), 0)
    width = next((cut.latents[first].down.rows.shape[-1] for first in given if first in cut.latents), 0)
    own = {first: first.slots(name) for first in given}
    slots = {}
    for role in dict.fromkeys(role for each in own.values() for role in each):
        pieces = {first: own[first][role].select(rows) for first, (_, rows) in given.items() if role in own[first]}

        def joined(indices: list[Tensor], pieces: Mapping[Projection, Slot] = pieces) -> Tensor:
            by_first = dict(zip(pieces, indices, strict=True))
            filled = [by_first.get(first, torch.full_like(rows, -1)) for first, (_, rows) in given.items()]
            if rank and filled[0].ndim == 2:
                room = [(0, width) if first in cut.latents else (rank, 0) for first in given]
                filled = [F.pad(index, pad, value=-1) for index, pad in zip(filled, room, strict=True)]
            return torch.cat(filled)[order]

        alone = len(given) == 1 and not rank
        slots[role] = next(iter(pieces.values())) if alone else Slot.joined(list(pieces.values()), joined)
    return slots


def _read_latent(latent: Latent, names: str) -> Found:
    down, norm = latent.down, latent.norm
    start = norm.source if norm else latent.nodes[-1]
    numbered = torch.zeros(down.node.size).index_put_((down.layout,), torch.arange(1.0 * down.width))
    skipped = {down.biased: down.biased.sources[0]} if down.biased else {}
    taken = piece([down.node], [start], skipped).flat(numbered).view(-1, start.value.shape[-1])[0].round().long()
    slots = {role: slot.select(taken) for role, slot in down.slots(f"{names}_latent").items()}
    form, found = read_inner_norm(norm) if norm else (None, Found())
    for part, node in (("weight", norm.gain), ("bias", norm.bias)) if norm else ():
        slots |= {f"{names}_latent_norm.{part}": vector_slot(node)} if node else {}
    words = f"a latent of {len(taken)} for the {' and '.join(WORDS.get(name, 'gate') for name in names)}"
    step = ThroughLatent(names, form)
    return found + Found([Deviation(LATENT, words)], steps=(step,), slots=slots, facts={f"{names} latent": words})


def _judged(cut: AttentionCut, features: Mapping[str, Tensor], slots: Mapping[str, Slot]) -> Iterator[Deviation]:
    firsts = [first for name in "qkv" for first in feeding(cut, features[name])]
    bare = [WORDS[name] for name in "qkv" if f"{name}.weight" not in slots]
    queries = [first.slots("q")["q.weight"].start for first in feeding(cut, features["q"]) if first.weight]
    if any(first.repeats > 1 for first in firsts) or len(set(queries)) < len(queries):
        yield Deviation(ONE_HEAD, change={}, evidence="Observed: the same weight entries compute every head.")
    if bare and (len(bare) < 3 or cut.last.weight):
        yield Deviation(UNPROJECTED, " and ".join(bare), {}, (), "Observed: the product takes the input itself.")
    width = source_of(cut, features["q"]).rows.shape[-1]
    widths = {features["q"].numel(), cut.last.rows.shape[-1], cut.last.width}
    shape = Deviation(OTHER_SHAPE, "has no projections" if len(bare) == 3 else "has no output projection")
    if not cut.last.weight:
        yield shape
    elif widths != {width}:
        yield replace(shape, detail=f"works at width {max(widths, key=width.__ne__)} on inputs of {width}")
