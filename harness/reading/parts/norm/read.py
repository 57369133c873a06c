"""Explain a norm. Its traced steps are replayed on rows of every size, because eps shows only on small ones."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....core.causes import UNEXPLAINED, UNREADABLE
from ....core.compare import difference
from ....core.formula import Norm
from ....core.weights import Slot
from ....tracing.graph import Node, replay
from ..axes import layout_of
from ..fit import Fit, best, changed, confirmed, roundest, solve, together, ways
from ..flow import Flow
from ..part import Deviation, Found, Part, Sort, unknown
from ..slots import vector_slot
from . import causes
from .cut import NormCut

DEVIATIONS = ways(causes.RMS, causes.SAMPLE_VARIANCE, causes.EPS_OUTSIDE, causes.DIVISOR)
DEVIATIONS += ways(causes.MEAN, causes.AXIS, causes.AFFINE)
USUAL_EPS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-7, 1e-9, 0.0)
ANY_EPS = tuple(10.0**power for power in range(-16, 10))
LARGEST_EPS = 0.2
Known = dict[object, Fit[Norm] | None]  # by the lines of code, because the layers of a model are usually alike


@dataclass(frozen=True)
class Sample:
    x: Tensor  # [batch, length, features]
    y: Tensor
    weights: Mapping[str, Tensor]

    def error(self, form: Norm) -> float:
        if any(weight.shape != self.x.shape[self.x.ndim - weight.ndim :] for weight in self.weights.values()):
            return torch.inf
        return difference(form(self.weights, self.x), self.y)


def read_norm(flow: Flow, cut: NormCut, known: Known) -> Part:
    rows, results = layout_of(cut.source, flow.sizes), layout_of(cut.end, flow.sizes)
    if rows is None or results is None or rows.shape != results.shape:
        found = Found([Deviation(UNREADABLE, "a norm works on something other than one vector per position")])
        return Part(cut, Sort.NORM, [(cut.source, None)], found=found)
    weights = {name: node.value.squeeze() for name, node in _affine(cut).items()}
    sample = Sample(*_probe(cut, rows, results), weights)
    form, found = explain_norm(cut, sample, known)
    slots = {name: vector_slot(node) for name, node in _affine(cut).items()}
    scalar = [Deviation(causes.ONE_GAIN)] * any(weight.numel() == 1 for weight in weights.values())
    picture = (form(weights, sample.x)[0], sample.y[0]) if form and sample.error(form) < torch.inf else None
    found += Found(scalar, slots=slots, conventions=gain_convention(slots.get("weight")))
    return Part(cut, Sort.NORM, [(cut.source, cut.source.value.flatten()[rows])], form, found, picture)


def read_inner_norm(cut: NormCut) -> tuple[Norm | None, Found]:
    """One over the last axis of any tensor. Its gain and bias are left to the caller."""
    index = torch.arange(cut.source.size).view(cut.source.value.shape)
    neutral = {node: torch.full_like(node.value, name == "weight") for name, node in _affine(cut).items()}
    for axis in reversed(range(index.ndim)):
        rows = index.movedim(axis, -1).reshape(1, -1, index.shape[axis])
        form, found = explain_norm(cut, Sample(*_probe(cut, rows, rows, neutral), {}), {}, rare=False)
        if form and all(each.cause is not UNEXPLAINED for each in found.deviations):
            across = Deviation(causes.AXIS, "", None, cut.nodes, confirmed(found.error))
            deviations = [replace(each, change=None) for each in found.faults] + [across] * (axis < index.ndim - 1)
            return form, Found(deviations, error=found.error)
    return None, unknown("a norm of its own", cut.nodes)


def explain_norm(cut: NormCut, sample: Sample, known: Known, rare: bool = True) -> tuple[Norm | None, Found]:
    code = tuple((node.op, node.place.file, node.place.line) for node in cut.nodes)
    earlier = [replace(fit, error=sample.error(fit.form)) for fit in [known.get(code)] if fit]
    hopeless = code in known and not earlier
    search = _by_length(sample) if cut.by_length else iter(())
    fit = known[code] = best(itertools.chain(earlier, search, () if hopeless else _fits(sample, rare)))
    if fit is None:
        unexplained = Found([Deviation(UNEXPLAINED, "A norm differs from the formula")])
        return (None, unknown("a norm that divides by the vector's length")) if cut.by_length else (Norm(), unexplained)
    deviations = [*fit.deviations, *_eps_faults(fit)]
    form = replace(fit.intended, eps=Norm.eps) if len(deviations) > len(fit.deviations) else fit.intended
    deviations = [replace(each, nodes=cut.nodes, evidence=confirmed(fit.error)) for each in deviations]
    facts = {"norm": name_of_norm(form), "eps": f"eps {fit.base.eps:g}"}
    return form, Found(deviations, facts=facts, error=fit.error)


def name_of_norm(form: Norm) -> str:
    return "LayerNorm" if form.about_mean else "RMSNorm"


def gain_convention(gain: Slot | None) -> dict[str, str]:
    return {"gain": f"{gain.offset:g} + g" if gain.offset else "g"} if gain else {}


def _affine(cut: NormCut) -> dict[str, Node]:
    return {name: node for name, node in (("weight", cut.gain), ("bias", cut.bias)) if node}


def _probe(
    cut: NormCut, rows: Tensor, results: Tensor, fixed: Mapping[Node, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    generator, count = torch.Generator().manual_seed(0), rows.shape[:2].numel()
    sizes = torch.logspace(-3.5, 3, count)[torch.randperm(count, generator=generator)]
    x = (torch.randn(rows.shape, generator=generator) + 0.5) * sizes.view(*rows.shape[:2], 1)
    flat = torch.empty(rows.numel()).index_put_((rows,), x)
    given = {entry: flat.view(entry.value.shape) for entry in cut.entries}
    return x, replay(cut.end, {**given, **(fixed or {})}).flatten()[results]


def _fits(sample: Sample, rare: bool) -> Iterator[Fit[Norm]]:
    def fit(deviations: tuple[Deviation, ...], eps: float) -> Fit[Norm]:
        return Fit(Norm(eps), deviations, sample.error(changed(Norm(eps), deviations)))

    usual = tuple(ways(causes.SAMPLE_VARIANCE, causes.EPS_OUTSIDE)[:2])  # this pair has been copied far and wide
    likely = [(), *together(DEVIATIONS, 1), usual, (DEVIATIONS[0], usual[1])]
    likely = likely if rare else [each for each in likely if all(one.cause is not causes.AXIS for one in each)]
    yield from (fit(deviations, eps) for deviations in likely for eps in USUAL_EPS)
    for attempt in (functools.partial(fit, deviations) for deviations in likely):
        yield attempt(solve(lambda eps: attempt(eps).error, ANY_EPS)[0])  # noqa: B023
    others = [*together(DEVIATIONS, 2), *((*usual, each) for each in ways(causes.MEAN, causes.AXIS, causes.AFFINE))]
    yield from (fit(deviations, eps) for deviations in others * rare for eps in USUAL_EPS[:3])


def _by_length(sample: Sample) -> Iterator[Fit[Norm]]:
    """x / |x| times a constant is RMSNorm, with an eps that has no usual place."""
    plain = changed(Norm(0.0), DEVIATIONS[:1])
    largest = sample.x.norm(dim=-1) == sample.x.norm(dim=-1).max()
    times = roundest(float(sample.y[largest].norm() / plain(sample.weights, sample.x)[largest].norm()), 1e-7)
    length, root = f"the length {times * sample.x.shape[-1] ** 0.5:.4g}", sample.x.shape[-1] ** 0.5
    for way in ways(causes.EPS_OUTSIDE):
        deviations = DEVIATIONS[0], Deviation(causes.BY_LENGTH, length, {**(way.change or {}), "times": times})
        for eps in (each / by for each in USUAL_EPS for by in (1, root)):
            yield Fit(Norm(eps), deviations, sample.error(changed(Norm(eps), deviations)))


def _eps_faults(fit: Fit[Norm]) -> Iterator[Deviation]:
    eps = fit.base.eps
    if eps == 0 and fit.form.spread is fit.base.spread:
        yield Deviation(causes.NO_EPS, change={"eps": eps})
    if eps > LARGEST_EPS:
        yield Deviation(causes.LARGE_EPS, f"{eps:g}", {"eps": eps})
