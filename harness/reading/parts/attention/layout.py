"""Follow an attention's entries through its two products, and give every score its row, head, query and key."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.causes import Cause
from ....tracing.graph import Node, between
from ..flow import Flow
from ..part import Unknown
from ..products import Product, product_of
from .cut import AttentionCut, Site
from .grid import Grid, Weighing, weighing_of
from .heads import ACROSS_ROWS, AXIS, BY_RESHAPE, SPLIT, Heads, read_heads, split_fault
from .operands import Rows, measure, rows_of, stacked
from .softmax import WEIGHTED_SUM

Problem = tuple[Cause, str]


@dataclass(frozen=True)
class Layout:
    q: Rows
    k: Rows
    v: Rows
    heads: Heads | None  # None where the split is faulty; scores then keep the coordinates of their product
    weighing: Weighing | None  # None where the scores are pooled
    places: Tensor | None  # [4, entry]: the row, head, position and feature of each entry of the weighted sums
    values: Tensor | None  # [head, feature]: the projected features that each head sums
    problems: list[Problem]
    pooled: str = ""

    @property
    def along_sentence(self) -> bool:
        """Whether the scores' queries and keys are the positions."""
        return self.weighing is not None and all(cause is not AXIS for cause, _ in self.problems)


def read_layout(flow: Flow, cut: AttentionCut, skipped: Mapping[Node, Node]) -> Layout:
    scores = [_product(site.score) for site in cut.sites]
    repaired = [_gather(site) for site in cut.sites]
    gathers, problems = [product for product, _ in repaired], [each for _, each in repaired[:1] if each]
    pooled = _pooled(cut.sites[0], scores[0])
    if not (pooled or problems) and _sums_over_first(cut.sites[0], scores[0], gathers[0]):
        if _normalised_the_other_way(gathers[0]):
            problems.append((WEIGHTED_SUM, "are weighed by the transposed weights"))
        else:
            scores = [each.swapped() for each in scores]
    q, k, v = _operands(cut, scores, gathers, skipped)
    heads = read_heads(q, k)
    if not isinstance(heads, Heads):
        problems.append(heads)
    elif problem := split_fault(v):
        problems.append((SPLIT, BY_RESHAPE) if problem[0] is AXIS else problem)
    layout = Layout(q, k, v, heads if isinstance(heads, Heads) else None, None, None, None, problems, pooled)
    if pooled:
        return layout
    labels, shape = _labels(flow, layout)
    own = _scattered([each.node for each in scores], [each.indices()[2] for each in scores], labels)
    layout = replace(layout, weighing=weighing_of(flow, cut.sites, own, shape))
    followed = layout.along_sentence and all(cause is not WEIGHTED_SUM for cause, _ in problems)
    return _with_sums(layout, gathers) if followed else layout


def _product(node: Node) -> Product:
    if (product := product_of(node)) is None or not product.summed and node.op == "matmul":
        raise Unknown("a product of its own")
    return product


def _gather(site: Site) -> tuple[Product, Problem | None]:
    """With the weights on the left. An einsum whose letters do not match is read as if they did."""
    product = _product(site.gather)
    product = product if product.operands[0] is site.shares else product.swapped()
    weights, values, result = product.labels
    if (
        product.summed
        and len(set(weights)) == len(weights)
        and not (product.summed_alone(0) or product.summed_alone(1))
    ):
        return product, None
    if product.summed_alone(1):
        detail = "are summed with no regard to the weights, as when an einsum gives keys and values different letters"
    else:
        detail = "pass through unmixed" if product.summed_alone(0) else "are scaled by each position's weight on itself"
    length = (product.summed_alone(1) or [label for label in weights[::-1] if label in values and label in result])[0]
    labels = [*weights[:-1], "key"], ["key" if label == length else label for label in values], result
    return replace(product, labels=labels), (WEIGHTED_SUM, detail)


def _pooled(site: Site, score: Product) -> str:
    """How the scores of several heads are joined before the softmax, if they are."""
    way = between([site.score], [site.shares])
    softmax = next((node for node in way if node.op in ("softmax", "exp")), None)
    pools = [node.op for node in way if softmax and node.index < softmax.index and node.op in ("sum", "mean")]
    several = sum(score.size(label) > 1 for label in (*score.summed, *score.summed_alone(0))) > 1
    return "averaged" if "mean" in pools else "summed" if pools or several else ""


def _sums_over_first(site: Site, score: Product, gather: Product) -> bool:
    """Whether the weighted sum runs along the first operand of the score product, which is then the key."""
    index = score.indices()[2]
    row = torch.zeros(site.score.size).index_put_((index,), 1.0 + torch.arange(index.shape[1])[:, None])
    carried = Grid([site.score], [row.view(site.score.value.shape)], row.shape).at([site.shares]).labels[0]
    along = carried.flatten()[gather.indices()[0]]
    return bool(((along != along.amax(-1, keepdim=True)) & (along > 0)).any())


def _normalised_the_other_way(gather: Product) -> bool:
    weights = gather.operands[0].value.flatten()[gather.indices()[0]]
    return torch.allclose(weights.sum(1), torch.ones(())) and not torch.allclose(weights.sum(2), torch.ones(()))


def _operands(
    cut: AttentionCut, scores: list[Product], gathers: list[Product], skipped: Mapping[Node, Node]
) -> list[Rows]:
    sides = [(scores, 0), (scores, 1), (gathers, 1)]
    origins = iter(measure(cut, [each.operands[side] for products, side in sides for each in products], skipped))
    indices = [[each.indices()[side] for each in products] for products, side in sides]
    indices[2] = [index.mT for index in indices[2]]  # a value is a row, like a key
    return [rows_of(cut, [next(origins) for _ in own], own) for own in indices]


def _labels(flow: Flow, layout: Layout) -> tuple[Tensor, torch.Size]:
    """[n, query row, key row]: 1 + each score's index in the flattened [batch, head, query, key]."""
    q, k, heads = layout.q, layout.k, layout.heads
    if heads is None:
        blocks = len(q.real)
        batch = flow.sizes.batch if blocks % flow.sizes.batch == 0 else 1
        shape = torch.Size([batch, blocks // batch, q.real.shape[1], k.real.shape[1]])
        return torch.arange(1, shape.numel() + 1).view(blocks, *shape[2:]), shape
    shape = torch.Size([*heads.queries.index.shape[:3], heads.keys.index.shape[2]])
    row = (q.batch * shape[1] + heads.of_row) * shape[2] + q.position
    return (row[:, :, None] * shape[3] + k.position[:, None] + 1) * (q.real[:, :, None] & k.real[:, None]), shape


def _scattered(nodes: list[Node], indices: list[Tensor], labels: Tensor) -> list[Tensor]:
    """The labels of the stacked blocks, back in the shape of each site's own tensor."""
    blocks = labels.split([len(index) for index in indices])
    return [
        torch.zeros(node.size, dtype=torch.long)
        .index_put_((index,), own[:, : index.shape[1], : index.shape[2]])
        .view(node.value.shape)
        for node, index, own in zip(nodes, indices, blocks, strict=True)
    ]


def _with_sums(layout: Layout, gathers: list[Product]) -> Layout:
    assert layout.weighing
    grid, v = layout.weighing.shares, layout.v
    by_node = dict(zip(grid.nodes, grid.labels, strict=True))
    labels = stacked([by_node[each.operands[0]].flatten()[each.indices()[0]] for each in gathers], 0)
    _, heads, queries, keys = grid.shape
    row, key = (labels.amax(-1) - 1) // keys, (labels - 1) % keys
    if bool((((labels - 1) // keys != row[..., None]) & (labels > 0)).any()):
        raise Unknown("weights that are rearranged before they meet the values")
    batch, head, position = row // (heads * queries), row // queries % heads, row % queries
    places = _places(gathers, torch.stack([batch, head, position]))
    if layout.problems:
        return replace(layout, places=places)
    if bool((((v.position[:, None] != key) | (v.batch[:, None] != batch[..., None])) & (labels > 0)).any()):
        return replace(layout, places=places, problems=[(SPLIT, ACROSS_ROWS)])
    features = v.columns.index[..., 0].amax(1)[:, None].expand(-1, row.shape[1], -1)
    values = torch.full((heads, features.shape[-1]), -1).index_put_((head[row >= 0],), features[row >= 0])
    return replace(layout, places=places, values=values)


def _places(gathers: list[Product], of_row: Tensor) -> Tensor:
    starts = list(accumulate((each.node.size for each in gathers), initial=0))
    index = stacked([each.indices()[2] + start for each, start in zip(gathers, starts, strict=False)], -1)
    known = torch.cat(
        [of_row[..., None].expand(-1, *index.shape), torch.arange(index.shape[2]).expand(1, *index.shape)]
    )
    places = torch.full((4, starts[-1] + 1), -1)
    places[:, index] = known
    return F.pad(places[:, :-1], (0, 1), value=-1)
