"""A module may take its padding in two spellings, and refuse both at once."""

import pytest
import torch
from plain import Attention

from transformer_spec import check


class Either(Attention):
    fill = -torch.inf

    def forward(self, x, attention_mask=None, padding_mask=None):
        if attention_mask is not None and padding_mask is not None:
            self.given_both(attention_mask, padding_mask)
        q, k, v = (self.heads(project(x)) for project in (self.q, self.k, self.v))
        scores = self.scores(q, k)
        if attention_mask is not None:
            scores = scores.masked_fill(attention_mask[:, None, None] == 0, -torch.inf)
        if padding_mask is not None:
            scores = scores.masked_fill(padding_mask[:, None, None], self.fill)
        return self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    def given_both(self, one, other):
        raise ValueError("pass one mask only")


class Unread(Either):
    def scores(self, q, k):
        return super().scores(q, k).sin()


class WeakSecondMask(Either):
    fill = -5.0


class FailsToJoin(Either):
    def given_both(self, one, other):
        return one & other.T


@pytest.mark.parametrize("make, verdict", [(Either, "conforms"), (Unread, "unchecked")])
def test_the_second_mask_is_left_out_and_listed(make, verdict):
    report = check(make())
    assert report.verdict == verdict
    assert "unchecked.crash" not in [finding.id for finding in report.findings]
    assert "not exercised: padding_mask" in report.reading


def test_a_fault_of_the_second_mask_is_still_named():
    assert "mask.weak-fill" in [finding.id for finding in check(WeakSecondMask()).findings]


def test_a_mistake_in_joining_them_is_no_refusal():
    assert not check(FailsToJoin())
