"""Faults of routers, and of the way from tokens to experts and back."""

import torch

from .base import Experts
from .entry import fault
from .experts import ExpertsAllRun, ExpertsSorted, OneExpert, SharedExpert


@fault("jingyaogong/minimind/issues/858")
class OneExpertRenormalised(OneExpert):
    """A single share is divided by itself, so the router never learns."""

    def rescale(self, shares):
        return shares / (shares.sum(-1, keepdim=True) + 1e-20)


@fault("davidmrau/mixture-of-experts/issues/27")
class SoftmaxOverOneExpert(OneExpert):
    """The softmax is over the one best logit, so the router never learns."""

    def rate(self, logits):
        return logits

    def rescale(self, shares):
        return shares.softmax(-1)


@fault()
class SharesIgnored(Experts):
    """The chosen experts are averaged, so the router never learns."""

    def expert(self, number, tokens, shares):
        return self.experts[number](tokens) / self.top


@fault()
class RouterSoftmaxOverTokens(Experts):
    """The router's softmax is over the tokens."""

    def rate(self, logits):
        return logits.softmax(0)


@fault("databricks/megablocks/pull/87")
class SharesRenormalisedOverTokens(Experts):
    """The shares are divided by their sum over the tokens."""

    def rescale(self, shares):
        return shares / shares.sum(0, keepdim=True)


@fault()
class RoutedByMeanOfRow(Experts):
    """The mean of a row, later tokens included, chooses the experts of all its tokens."""

    def forward(self, x):
        logits = self.router(x.mean(1, keepdim=True).expand_as(x)).flatten(0, 1)
        shares, chosen = self.choose(self.rate(logits))
        return self.mix(x.flatten(0, 1), self.rescale(shares), chosen).view_as(x)


@fault()
class CapacityInEvaluation(Experts):
    """Even in evaluation an expert drops the tokens beyond its even share, so rows compete for it."""

    def mix(self, tokens, shares, chosen):
        queue = torch.nn.functional.one_hot(chosen, self.count).sum(1).cumsum(0).gather(1, chosen)
        capacity = -(-chosen.numel() // self.count)
        return super().mix(tokens, shares * (queue <= capacity), chosen)


@fault()
class WorstExpertsChosen(Experts):
    """An ascending sort is cut at its start."""

    def choose(self, ratings):
        shares, chosen = ratings.sort(-1)
        return shares[:, : self.top], chosen[:, : self.top]


@fault()
class SharesInAnotherOrder(Experts):
    """The chosen experts are sorted by number, and their shares are not."""

    def choose(self, ratings):
        shares, chosen = super().choose(ratings)
        return shares, chosen.sort(-1).values


@fault()
class SlotTakenForExpert(Experts):
    """The best share goes to the first expert, whichever was chosen."""

    def mix(self, tokens, shares, chosen):
        return sum(self.expert(slot, tokens, shares[:, slot, None]) for slot in range(self.top))


@fault()
class ExpertsOverwrite(Experts):
    """Each expert's output is assigned, so a token keeps only that of its last."""

    def mix(self, tokens, shares, chosen):
        output = torch.zeros_like(tokens)
        for number in range(self.count):
            rows, slots = torch.where(chosen == number)
            output[rows] = self.expert(number, tokens[rows], shares[rows, slots, None])
        return output


@fault()
class LastExpertSkipped(Experts):
    """The loop stops one expert short, though the router can choose that one."""

    def mix(self, tokens, shares, chosen):
        dense = shares.new_zeros(len(tokens), self.count).scatter(1, chosen, shares)
        return sum(self.expert(number, tokens, dense[:, number, None]) for number in range(self.count - 1))


@fault()
class UnchosenLogitsZeroed(ExpertsAllRun):
    """Logits that were not chosen are set to zero, which the softmax gives weight."""

    unchosen = 0


@fault()
class SortedTwice(ExpertsSorted):
    """The outputs are put back by the sorting permutation, and not by its inverse."""

    def put_back(self, outputs, order):
        return outputs[order]


@fault()
class CopiesTiled(ExpertsSorted):
    """The copies of the tokens are tiled, while their choices lie side by side."""

    def copies(self, tokens):
        return tokens.repeat(self.top, 1)


@fault("divyamakkar0/JAXformer/issues/21")
class SharedExpertThrownAway(SharedExpert):
    """The shared expert runs, and only the routed ones are returned."""

    def forward(self, x):
        self.shared(x)
        return Experts.forward(self, x)
