"""Losses, as functions of (logits, labels), and the ways in which a `forward` offers one."""

import torch
import torch.nn.functional as F

from usage.caches import Translator
from usage.decoder import WORDS, Body, Tuples


def aligned(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def shifted(logits, labels, **options):
    return aligned(logits[:, :-1], labels[:, 1:], **options)


def terms(logits, labels, **options):
    return shifted(logits, labels, reduction="none", **options).view(len(labels), -1)


def smoothed_everywhere(logits, labels):
    return 0.9 * shifted(logits, labels) - 0.1 * logits[:, :-1].log_softmax(-1).mean()


def mask_not_shifted(logits, labels):
    kept = labels[:, :-1] != -100
    return (terms(logits, labels.clamp(min=0)) * kept).sum() / kept.sum()


def shifted_when_flat(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1)[:-1], labels[:, 1:].flatten()[1:])


def mean_of_chunks(logits, labels):
    chunks = zip(logits.flatten(0, 1).split(128), labels.flatten().split(128), strict=True)
    return torch.stack([F.cross_entropy(*chunk) for chunk in chunks]).mean()


SOUND = {
    "the labels are shifted inside": shifted,
    "the caller must shift": aligned,
    "label -1 is ignored": lambda z, y: aligned(z, y, ignore_index=-1),
    "label 0 is ignored": lambda z, y: aligned(z, y, ignore_index=0),
    "smoothed by 0.1": lambda z, y: shifted(z, y, label_smoothing=0.1),
    "a further term": lambda z, y: shifted(z, y) + 1e-2 * z.logsumexp(-1).square().mean(),
    "summed": lambda z, y: shifted(z, y, reduction="sum"),
    "each row weighs the same": lambda z, y: (terms(z, y).sum(1) / (y[:, 1:] != -100).sum(1)).mean(),
}
FAULTS = {
    "a mean of chunks": (mean_of_chunks, "loss.mean-of-chunks"),
    "half detached": (lambda z, y: shifted((z + z.detach()) / 2, y), "loss.gradient-detached"),
    "a constant term": (lambda z, y: shifted(z, y) + z.softmax(-1).mean(), "loss.auxiliary-term-constant"),
    "shifted twice": (lambda z, y: shifted(z[:, :-1], y[:, 1:]), "loss.shift"),
    "shifted, flattened and shifted again": (shifted_when_flat, "loss.shift"),
    "shifted when flat": (lambda z, y: F.cross_entropy(z.flatten(0, 1)[:-1], y.flatten()[1:]), "loss.scrambled"),
    "shifted backwards": (lambda z, y: aligned(z[:, 1:], y[:, :-1]), "loss.shift"),
    "softmax first": (lambda z, y: shifted(z.softmax(-1), y), "loss.from-probabilities"),
    "nll of logits": (lambda z, y: F.nll_loss(z.mT, y), "loss.not-log-probabilities"),
    "nll of probabilities": (lambda z, y: F.nll_loss(z.softmax(-1).mT, y), "loss.not-log-probabilities"),
    "softmax over positions": (lambda z, y: F.nll_loss(z.log_softmax(1).mT, y), "loss.not-log-probabilities"),
    "view for transpose": (lambda z, y: F.cross_entropy(z.view(len(z), WORDS, -1), y), "loss.scrambled"),
    "sequence first": (lambda z, y: aligned(z.transpose(0, 1), y), "loss.scrambled"),
    "ignored labels counted": (lambda z, y: terms(z, y).mean(), "loss.count"),
    "counted before the shift": (lambda z, y: terms(z, y).sum() / (y != -100).sum(), "loss.count"),
    "ignored labels clamped": (lambda z, y: shifted(z, y.clamp(min=0)), "loss.ignored-labels"),
    "smoothing ignores nothing": (smoothed_everywhere, "loss.ignored-labels"),
    "mask not shifted": (mask_not_shifted, "loss.ignored-labels"),
}


class Labelled(Body):
    def __init__(self, formula=shifted):
        super().__init__()
        self.formula = formula

    def forward(self, ids, labels=None):
        logits = self.run(ids)[0]
        return {"loss": None if labels is None else self.formula(logits, labels), "logits": logits}


class LastUnlessAsked(Labelled):
    """It leaves the loss in an attribute."""

    def forward(self, idx, targets=None):
        logits = self.run(idx)[0]
        self.last_loss = None if targets is None else self.formula(logits, targets)
        return logits[:, -1:] if targets is None else logits


class LossOnly(Labelled):
    def forward(self, idx, targets=None):
        logits = self.run(idx)[0]
        return logits if targets is None else self.formula(logits, targets)


class IdsAlone(Labelled):
    def forward(self, ids, return_loss=False):
        logits = self.run(ids)[0]
        return self.formula(logits, ids) if return_loss else logits


class Wrapper(torch.nn.Module):
    def __init__(self, formula=shifted):
        super().__init__()
        self.net, self.formula = Tuples(), formula

    def forward(self, tokens):
        return self.formula(self.net(tokens), tokens)


class ShiftsItsInput(Translator):
    def __init__(self, formula=aligned):
        super().__init__()
        self.formula = formula

    def forward(self, src, tgt=None, labels=None):
        logits = super().forward(src, F.pad(labels[:, :-1], (1, 0), value=1) if tgt is None else tgt)[0]
        return logits if labels is None else (self.formula(logits, labels), logits)


def focal(logits, labels):
    return (torch.expm1(-terms(logits, labels)).square() * terms(logits, labels)).mean()


class Masked(Labelled):
    def __init__(self, reads_it):
        super().__init__(aligned)
        self.reads_it = reads_it

    def forward(self, ids, labels=None, loss_mask=None):
        counts = loss_mask is not None and self.reads_it
        return super().forward(ids, labels=labels.masked_fill(loss_mask == 0, -100) if counts else labels)
