"""Sound routers, and ways to store and run experts."""

import torch
import torch.nn.functional as F
from torch import nn

from . import reference
from .base import HIDDEN, WIDTH, Experts, FeedForward, linear
from .entry import sound


@sound()
class ExpertsRenormalised(Experts):
    """A softmax rates eight listed experts, and the best three share the whole weight."""


@sound(share=lambda rating, total: rating)
class ExpertsNotRenormalised(Experts):
    """The best experts keep their probabilities."""

    def rescale(self, shares):
        return shares


@sound(top=1)
class OneExpert(ExpertsNotRenormalised):
    """The best expert is weighted by its probability."""

    top = 1


@sound()
class SoftmaxAfterChoice(Experts):
    """The softmax is over the best logits."""

    def rate(self, logits):
        return logits

    def rescale(self, shares):
        return shares.softmax(-1)


@sound(tolerance=1e-6)
class RouterInFloat32(Experts):
    """The router's softmax is taken in float32."""

    def rate(self, logits):
        return F.softmax(logits, -1, dtype=torch.float32).to(logits.dtype)


@sound()
class ExpertsAllRun(Experts):
    """Every expert runs on every token, and a softmax of masked logits gives most of them no weight."""

    unchosen = -torch.inf

    def forward(self, x):
        logits = self.router(x)
        best, chosen = logits.topk(self.top)
        shares = torch.full_like(logits, self.unchosen).scatter(-1, chosen, best).softmax(-1)
        return torch.einsum("bte,ebtd->btd", shares, torch.stack([expert(x) for expert in self.experts]))


@sound(rate=lambda logits: 1 / (1 + (-logits).exp()), share=lambda rating, total: 2.5 * rating / total)
class SigmoidRouter(Experts):
    """Sigmoids rate the experts, and the renormalised shares are multiplied by a constant."""

    def rate(self, logits):
        return logits.sigmoid()

    def rescale(self, shares):
        return super().rescale(shares) * 2.5


@sound(rank=lambda w, ratings: ratings + w["selection_bias"])
class SelectionBias(SigmoidRouter):
    """A stored bias affects which experts are chosen, and not their shares."""

    def prepare(self):
        self.register_buffer("selection_bias", torch.linspace(-0.1, 0.1, self.count))

    def choose(self, ratings):
        chosen = (ratings + self.selection_bias).topk(self.top).indices
        return ratings.gather(-1, chosen), chosen


def in_best_groups(merit):
    def rank(w, ratings):
        best = sorted(range(4), key=lambda group: merit(ratings[2 * group : 2 * group + 2]))[2:]
        return ratings * torch.tensor([expert // 2 in best for expert in range(8)])

    return rank


@sound(rank=in_best_groups(max))
class ExpertGroupsByMaximum(Experts):
    """Only experts of the two best of four groups can be chosen, and a group is as good as its best."""

    def merit(self, groups):
        return groups.amax(-1)

    def choose(self, ratings):
        groups = ratings.unflatten(-1, (4, -1))
        merit = self.merit(groups)
        kept = torch.zeros_like(merit, dtype=torch.bool).scatter(-1, merit.topk(2).indices, True)
        return groups.masked_fill(~kept[..., None], 0).flatten(-2).topk(self.top)


@sound(rank=in_best_groups(sum))
class ExpertGroupsBySum(ExpertGroupsByMaximum):
    """A group is as good as the sum of its best two."""

    def merit(self, groups):
        return groups.topk(2).values.sum(-1)


@sound(top=1, share=lambda rating, total: rating, weighted=lambda expert, token, share: expert(share * token))
class ShareOnInput(SigmoidRouter):
    """As in Llama 4, the best expert's sigmoid multiplies its input."""

    top = 1

    def rescale(self, shares):
        return shares

    def expert(self, number, tokens, shares):
        return self.experts[number](tokens * shares)


def shared(w, token):
    return reference.feed_forward(w, token, lambda w: reference.apart(w, "shared."))


@sound(shared=shared)
class SharedExpert(Experts):
    """One more expert takes every token."""

    def prepare(self):
        self.shared = FeedForward()

    def forward(self, x):
        return super().forward(x) + self.shared(x)


@sound(shared=lambda w, token: shared(w, token) / (1 + torch.exp(-w["shared_gate.weight"] @ token)))
class SharedExpertGated(Experts):
    """A sigmoid of the token gates the shared expert."""

    def prepare(self):
        self.shared, self.shared_gate = FeedForward(), linear(WIDTH, 1)

    def forward(self, x):
        return super().forward(x) + self.shared_gate(x).sigmoid() * self.shared(x)


@sound(matrices=lambda w, e: (w["gate_up"][e, :HIDDEN], w["gate_up"][e, HIDDEN:], w["down"][e]))
class ExpertsStacked(Experts):
    """The experts' weights are stacked as [expert, output, input]."""

    def add_experts(self):
        self.gate_up = nn.Parameter(torch.randn(self.count, 2 * HIDDEN, WIDTH))
        self.down = nn.Parameter(torch.randn(self.count, WIDTH, HIDDEN))

    def expert(self, number, tokens, shares):
        gate, up = F.linear(tokens, self.gate_up[number]).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down[number]) * shares


@sound()
class ExpertsGathered(ExpertsStacked):
    """Each token gathers its experts' weights from the stack, for einsum."""

    def mix(self, tokens, shares, chosen):
        gate, up = torch.einsum("tkfd,td->tkf", self.gate_up[chosen], tokens).chunk(2, -1)
        return torch.einsum("tkdf,tkf,tk->td", self.down[chosen], F.silu(gate) * up, shares)


@sound(matrices=lambda w, e: (w["gate_up"][e].T[:HIDDEN], w["gate_up"][e].T[HIDDEN:], w["down"][e].T))
class ExpertsByBmm(Experts):
    """The weights are stacked as [expert, input, output], and `bmm` runs every expert on every token."""

    def add_experts(self):
        self.gate_up = nn.Parameter(torch.randn(self.count, WIDTH, 2 * HIDDEN))
        self.down = nn.Parameter(torch.randn(self.count, HIDDEN, WIDTH))

    def mix(self, tokens, shares, chosen):
        gate, up = torch.bmm(tokens.expand(self.count, -1, -1), self.gate_up).chunk(2, -1)
        dense = shares.new_zeros(len(tokens), self.count).scatter(1, chosen, shares)
        return (torch.bmm(F.silu(gate) * up, self.down) * dense.T[..., None]).sum(0)


@sound()
class ExpertsSorted(Experts):
    """Copies of the tokens are sorted by expert, run in one piece for each, and put back."""

    def copies(self, tokens):
        return tokens.repeat_interleave(self.top, 0)

    def run(self, tokens, counts):
        pieces = tokens.split(counts.tolist())
        return torch.cat([expert(piece) for expert, piece in zip(self.experts, pieces, strict=True)])

    def put_back(self, outputs, order):
        return outputs[order.argsort()]

    def mix(self, tokens, shares, chosen):
        order = chosen.flatten().argsort(stable=True)
        outputs = self.run(self.copies(tokens)[order], chosen.flatten().bincount(minlength=self.count))
        return (self.put_back(outputs, order).unflatten(0, (-1, self.top)) * shares[..., None]).sum(1)


@sound(matrices=lambda w, e: (w["gate_up"][e].T[:HIDDEN], w["gate_up"][e].T[HIDDEN:], w["down"][e].T), tolerance=1e-5)
class ExpertsByGroupedMm(ExpertsSorted):
    """`grouped_mm`, which refuses float64, runs the sorted tokens."""

    add_experts = ExpertsByBmm.add_experts

    def run(self, tokens, counts):
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(tokens, self.gate_up, offs=ends).chunk(2, -1)
        return F.grouped_mm(F.silu(gate) * up, self.down, offs=ends)
