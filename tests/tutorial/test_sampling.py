"""The loops of `impl/modern/sampling.py`, called directly.

The clauses find a loop's settings by trying them, and skip a setting that raises. These tests cannot skip.
"""

import itertools
from types import SimpleNamespace

import pytest
import torch

from transformer_spec.impl.modern.sampling import beam_search, draw, penalise, sample

WORDS = 5


class Table:
    """Stands in for a decoder: the logits at a position are the row of the word that stands there."""

    def __init__(self, seed=0):
        self.rows = torch.randn(WORDS, WORDS, generator=torch.Generator().manual_seed(seed))
        self.seen = []

    def __call__(self, ids):
        assert not torch.is_grad_enabled()
        self.seen.append(ids.tolist())
        return SimpleNamespace(logits=self.rows[ids])

    def score(self, words):
        return sum(self.rows.log_softmax(-1)[before, word] for before, word in itertools.pairwise(words))


def drawn(logits, top_k, top_p):
    torch.manual_seed(0)
    return draw(logits.expand(4000, -1), top_k, top_p).flatten().bincount(minlength=len(logits)) / 4000


def test_sampling_from_one_word_is_greedy_and_sees_the_newest_words():
    model, words = Table(), [0, 1, 2, 3]
    result = sample(model, torch.tensor([words]), 3, context_size=3, top_k=1)
    for _ in range(3):
        words.append(int(model.rows[words[-1]].argmax()))
    assert result.tolist() == [words]
    assert model.seen == [[words[end - 3 : end]] for end in (4, 5, 6)]


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.6}, {"repetition_penalty": 1.5}])
def test_sampling_passes_on_its_settings_and_by_default_changes_nothing(settings):
    model, ids = Table(), torch.tensor([[0, 3, 1]]).expand(200, -1)
    logits = penalise(model.rows[ids[:, -1]], ids, settings.get("repetition_penalty", 1))
    torch.manual_seed(0)
    expected = draw(logits, settings.get("top_k", WORDS), settings.get("top_p", 1))
    torch.manual_seed(0)
    assert torch.equal(sample(model, ids, 1, 8, **settings), torch.cat([ids, expected], 1))


def test_by_default_one_prompt_may_go_on_with_any_word():
    torch.manual_seed(0)
    assert {int(sample(Table(), torch.tensor([[1]]), 1, 8)[0, -1]) for _ in range(300)} == {*range(WORDS)}


def test_a_penalty_divides_a_positive_logit_and_multiplies_a_negative_one():
    logits = torch.tensor([[7.5, -7.5, 7.5]])
    assert penalise(logits, torch.tensor([[0, 1, 1]]), 3.0).tolist() == [[2.5, -22.5, 7.5]]


@pytest.mark.parametrize(
    "top_k, top_p, kept",
    [(9, 1.0, [1, 1, 1, 1]), (2, 1.0, [0, 1, 0, 1]), (4, 0.3, [0, 1, 0, 0]), (4, 0.75, [0, 1, 1, 1])],
)
def test_a_draw_keeps_the_proportions_of_the_likeliest_words(top_k, top_p, kept):
    shares = torch.tensor([0.1, 0.4, 0.2, 0.3])
    expected = shares * torch.tensor(kept)
    torch.testing.assert_close(drawn(shares.log(), top_k, top_p), expected / expected.sum(), atol=0.03, rtol=0)


def test_a_nucleus_ends_with_the_word_that_reaches_its_share():
    assert drawn(torch.zeros(4), 4, 0.5).count_nonzero() == 2


@pytest.mark.parametrize("seed", range(6))
def test_enough_beams_find_the_likeliest_continuation(seed):
    model = Table(seed)
    best = max(([1, 2, *words] for words in itertools.product(range(WORDS), repeat=3)), key=model.score)
    assert beam_search(model, torch.tensor([1, 2]), 3, num_beams=WORDS**2).tolist() == best


def test_a_search_starts_from_one_beam_and_keeps_four_by_default():
    model = Table()
    beam_search(model, torch.tensor([1, 2]), 3)
    assert [len(beams) for beams in model.seen] == [1, 4, 4]
