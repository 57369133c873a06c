"""Explain each stage of a traced pass on its own, so that faults add up instead of multiplying."""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..core.causes import OTHER_DESIGN, UNEXPLAINED, UNREADABLE, Cause, Finding, Place
from ..core.formula import Attention, FeedForward, Norm
from ..core.weights import Slot
from ..parts.cuts import STATISTICS, WHOLE_NORMS, Cut, Cuts, Pointwise, Sublayer
from ..parts.packing import Packing
from ..parts.projection import canonical, vector_slot
from ..tracing.trace import WEIGHS, Node, replay
from . import scores
from .attention import AttentionSearch, extra_keys, no_mask, other_design, overflows, shallow_fill
from .feedforward import explain_activation, is_pointwise
from .fit import Fit, confirmed
from .masking import INVERTED
from .norm import NO_EPS, ONE_GAIN, NormProbe

ONE_HEAD = Cause(
    "attention.heads-share-weights",
    "One head-sized projection serves every head.",
    "Each head should have its own projections, which read the whole input.",
    "Project with nn.Linear(width, width) and split afterwards, or build a new module for each head.",
)
UNPROJECTED = Cause(
    "attention.projection-missing",
    "The {} enter attention without a projection.",
    "Queries, keys and values should each pass through their own Linear.",
    "Apply the projection, and use its result.",
    explains=("parameters.unused",),
)
OTHER_SHAPE = Cause(
    "attention.other-shape",
    "The attention {}.",
    "torch.nn's has four square projections, so the module is compared with the formula instead.",
    "Nothing to change.",
    "variant",
)
OVERFLOW = Cause(
    "softmax.overflows",
    "The softmax takes exp of the raw scores, so large scores give NaN.",
    "It should subtract each row's maximum first.",
    "Use torch.softmax.",
    at=("exp",),
)


@dataclass(eq=False)
class Explained:
    cut: Cut
    part: str  # self, cross, ff, norm, activation or linear
    sources: list[tuple[Node, Tensor | None]]  # query, key and value for attention; otherwise one
    fit: Fit[Any] | None = None  # one that does not hold is the plain formula, for the clauses to compare with
    slots: dict[str, Slot | None] = field(default_factory=dict)
    packing: Packing | None = None
    picture: tuple[Tensor, Tensor] | None = None
    findings: list[Finding] = field(default_factory=list)
    inputs: list["Mix | None"] = field(default_factory=list)
    name: str = ""

    @property
    def attends(self) -> bool:
        return self.part in ("self", "cross")

    @property
    def sublayer(self) -> Sublayer:
        assert isinstance(self.cut, Sublayer)
        return self.cut

    @property
    def holds(self) -> bool:
        return self.fit is not None and self.fit.holds

    @property
    def takes_masks(self) -> bool:
        """Whether its formula is known, runs along the positions, and leaves keys to be masked."""
        causes = {each.cause for each in self.fit.deviations} if self.fit else set()
        return self.holds and not causes & {scores.AXIS, INVERTED}

    @property
    def path(self) -> str:
        return common_path([node.place.path for node in self.cut.nodes])

    @property
    def place(self) -> Place:
        return replace(self.cut.nodes[0].place, path=self.path)

    def finding(self, cause: Cause, detail: object = "", evidence: str = "") -> Finding:
        finding = cause.seen(detail, evidence, [line(cause, self.cut.nodes, self.path)], self.name)
        finding.picture = self.picture
        return finding

    def note(self, cause: Cause, detail: object = "", evidence: str = "") -> None:
        self.findings.append(self.finding(cause, detail, evidence))

    def take(self, fit: Fit[Any], what: str) -> None:
        self.fit = fit
        if not fit.holds:
            self.note(UNEXPLAINED, f"{what} differs from the formula")
        for deviation in fit.deviations:
            self.note(deviation.cause, deviation.detail, confirmed(fit))


Mix = dict[Explained | str, float]


def mix_of(cuts: Cuts, stages: list[Explained], node: Node, value: Tensor | None) -> Mix | None:
    """The weighted sum of inputs and stages that a tensor is, if it is one."""
    if not (mix := cuts.mix(node, value)):
        return None
    return {term if isinstance(term, str) else stages[cuts.stages.index(term)]: by for term, by in mix.items()}


def line(cause: Cause, nodes: list[Node], path: str) -> Place:
    """The line of the operation that a cause is about, or else of the stage's first one."""
    backwards = "last" in cause.at
    ordered = sorted(nodes, key=lambda node: (node.op not in cause.at, -node.index if backwards else node.index))
    return Place(path, ordered[0].place.file, ordered[0].place.line)


def common_path(paths: list[str]) -> str:
    return ".".join(os.path.commonprefix([path.split(".") for path in paths]))


@dataclass
class Explainer:
    """Remembers what explained earlier stages, because the layers of a model are usually alike."""

    heads: int | None = None
    depth: int = 0  # how many deviations one attention may need
    earlier: dict[type, list[Fit[Any]]] = field(default_factory=lambda: defaultdict(list))

    def explain(self, cuts: Cuts) -> list[Explained]:
        hopeless: set[frozenset[tuple[str | None, int | None]]] = set()
        stages = [self._stage(cuts, cut, hopeless) for cut in cuts.stages]
        for stage in stages:
            stage.inputs = [mix_of(cuts, stages, node, value) for node, value in stage.sources]
        return stages

    def _remember(self, fit: Fit[Any]) -> None:
        known = self.earlier[type(fit.base)]
        if fit.holds and not any((each.base, each.deviations) == (fit.base, fit.deviations) for each in known):
            known.append(fit)

    def _stage(self, cuts: Cuts, cut: Cut, hopeless: set[Any]) -> Explained:
        code = frozenset((node.place.file, node.place.line) for node in cut.nodes)
        if isinstance(cut, Pointwise):
            stage = Explained(cut, "activation", [(cut.source, canonical(cut.source, cut.sizes))])
            stage = self._norm(stage, cut, code not in hopeless) if cut.is_norm else stage
        elif cut.attends:
            stage = self._attention(cuts, cut, 0 if code in hopeless else self.depth)
        else:
            return self._feed_forward(cuts, cut)
        if not stage.holds and not any(finding.cause is OTHER_DESIGN for finding in stage.findings):
            hopeless.add(code)
        return stage

    def _norm(self, stage: Explained, cut: Pointwise, search: bool) -> Explained:
        stage.part = "norm"
        stage.slots = {name: vector_slot(node) for name, node in (("weight", cut.gain), ("bias", cut.bias)) if node}
        scalar = any(node and node.value.numel() == 1 for node in (cut.gain, cut.bias))
        if stage.sources[0][1] is None or cut.output is None:
            stage.note(UNREADABLE, "a norm works on something other than one vector per position")
            return stage
        probe = NormProbe(cut, len(self.earlier[Norm]))
        fit = probe.explain(self.earlier[Norm], search) or Fit(Norm())
        by_length = any(node.op in ("norm", "normalize") for node in cut.nodes)
        if by_length and (not fit.holds or any(each.cause.severity == "fault" for each in fit.deviations)):
            stage.note(OTHER_DESIGN, "a norm that divides by the vector's length")
            return stage
        self._remember(fit)
        stage.picture = probe.picture(fit.intended)
        stage.take(fit, "A norm")
        if fit.holds and fit.base.eps == 0 and "spread" not in {step for d in fit.deviations for step in d.change}:
            stage.note(NO_EPS, "", confirmed(fit))
        if scalar:
            stage.note(ONE_GAIN)
        return stage

    def _feed_forward(self, cuts: Cuts, cut: Sublayer) -> Explained:
        first, last = cut.firsts[0], cut.last
        stage = Explained(cut, "ff" if last.weight else "linear", [(first.source, first.x)])
        stage.slots = {
            f"{name}.{part}": s for name, p in (("in", first), ("out", last)) for part, s in p.slots().items()
        }
        if not last.weight:
            return stage
        if len(cut.firsts) > 1 or first.width == 2 * last.x.shape[-1]:
            stage.note(OTHER_DESIGN, "a gated feed-forward")
        elif first.output.shape != last.x.shape or any(
            node in cuts.strays or node.op in STATISTICS | WHOLE_NORMS for node in cut.core
        ):
            stage.note(OTHER_DESIGN, "further parameters or a norm inside the feed-forward")
        elif (fit := explain_activation(first.output, last.x)) or not is_pointwise(first.output, last.x):
            fit = fit or Fit(FeedForward())
            stage.picture = fit.intended.activation(first.output)[0], last.x[0]
            stage.take(fit, "A feed-forward's activation")
        else:
            stage.note(OTHER_DESIGN, "an activation of its own")
        return stage

    def _attention(self, cuts: Cuts, cut: Sublayer, depth: int) -> Explained:
        search, earlier = AttentionSearch(cuts, cut, self.heads), self.earlier[Attention]
        found = search.explain(earlier, range(1))
        design = None if found else other_design(cuts, cut)
        found = found or (None if design else search.explain(earlier, range(1, depth + 1)))
        weighs = any(node.op in WEIGHS | {"exp"} for node in cut.core)
        if not found and search.readings:
            found = search.readings[0][0], Fit(search.readings[0][1])
        sources = found[0].packing.sources(cut) if found else [cut.firsts[n] for n in (0, -1, -1)]
        crosses = "x" in sources[0].source.streams and not any("x" in each.source.streams for each in sources[1:])
        stage = Explained(cut, "cross" if crosses else "self", [(each.source, each.x) for each in sources])
        if design or not found or not (weighs or found[1].holds):
            unknown = "a product of two tensors has no queries, keys and values of matching shapes, or no softmax"
            stage.note(OTHER_DESIGN if design else UNREADABLE, design or unknown)
            return stage
        heads, fit = found
        self._remember(fit)
        stage.packing = heads.packing
        stage.slots = heads.packing.slots(cut) | {f"{r}.extra": vector_slot(n) for r, n in extra_keys(cut).items()}
        expected = heads.by(fit.intended, no_mask(cut, heads.packing))
        stage.picture = None if expected is None else (expected[0], heads.merged[0])
        stage.take(fit, "An attention")
        if fit.holds:
            _judge_projections(stage, cut, heads.packing)
            _judge_softmax(stage, cut)
        return stage


def _judge_projections(stage: Explained, cut: Sublayer, packing: Packing) -> None:
    sources, width = packing.sources(cut), packing.sources(cut)[0].x.shape[-1]
    if packing.one_head_for_all or any(source.repeats > 1 for source in sources):
        stage.note(ONE_HEAD, "", "Observed: the same weight entries compute every head.")
    if bare := [name for name, each in zip(("queries", "keys", "values"), sources, strict=True) if not each.weight]:
        stage.note(UNPROJECTED, " and ".join(bare), "Observed: the product takes the input itself.")
    inner = {sum(len(columns) for _, columns in pieces) for pieces in packing.roles}
    if not cut.last.weight:
        stage.note(OTHER_SHAPE, "has no output projection")
    elif inner | {cut.last.width} != {width}:
        stage.note(
            OTHER_SHAPE, f"works at width {max(inner | {cut.last.width}, key=width.__ne__)} on inputs of {width}"
        )


def _judge_softmax(stage: Explained, cut: Sublayer) -> None:
    assert stage.fit
    untouched = not any("normalise" in deviation.change for deviation in stage.fit.deviations)
    if untouched and overflows(cut, lambda given: replay(cut.last.source, given)):
        stage.note(OVERFLOW, "", "Observed: with queries and keys 100 times larger, the result is not finite.")
    if deviation := shallow_fill(cut):
        stage.note(deviation.cause, deviation.detail, "Observed: that constant fills the scores.")
