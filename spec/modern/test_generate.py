"""`impl.modern`'s `generate`, held to its own `forward`."""

import torch

from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import assert_refuses, seeded
from transformer_spec.spec.modern.subjects import small_decoder, tokens

ABOUT = {"source": "this project", "met_in": "modern/model.py:Decoder"}


def scripted(model, rows):
    """Makes row r say `rows[r]`, and returns a list that gets each pass's length and whether it tracks gradients."""
    passes = []

    def say(head, inputs, logits):
        passes.append((logits.size(1), torch.is_grad_enabled()))
        return torch.zeros_like(logits).index_put_(
            (torch.arange(len(rows)), torch.tensor(-1), torch.tensor(rows)[:, len(passes) - 1]), logits.new_ones(())
        )

    model.head.register_forward_hook(say)
    return passes


@clause("modern.greedy-is-the-argmax-loop", **ABOUT)
def test_greedy_generation_is_the_argmax_loop(impl):
    """By default, `generate` appends the likeliest token of a full pass, `max_new_tokens` times."""
    model, expected = small_decoder(impl.modern, window=4), tokens(length=3)
    for count in range(6):
        assert model.generate(tokens(length=3), count).equal(expected)
        expected = torch.cat([expected, model(expected).logits[:, -1:].argmax(-1)], dim=1)


@clause("modern.generation-reads-each-token-once", **ABOUT)
def test_generation_uses_the_cache(impl):
    """After the prompt, each step of `generate` runs the model on one token, and none tracks gradients."""
    model = small_decoder(impl.modern)
    passes = scripted(model, [[3, 4, 5]])
    model.generate(tokens(1, 4), 3)
    assert passes == [(4, False), (1, False), (1, False)]


@clause("modern.rows-end-on-their-own", **ABOUT)
def test_each_row_ends_at_its_own_end_token(impl):
    """A row repeats `eos_id` once it has said it, and `generate` returns when every row has. Prompts may hold it."""
    model = small_decoder(impl.modern)
    scripted(model, [[3, 4, 0, 5, 6, 7], [8, 2, 10, 4, 11, 12]])
    assert model.generate(torch.tensor([[1], [4]]), 6, eos_id=4).tolist() == [[1, 3, 4, 4, 4], [4, 8, 2, 10, 4]]


@clause("modern.padded-prompts-go-on-as-alone", **ABOUT)
def test_a_padded_prompt_is_continued_as_it_is_alone(impl):
    """Prompts that are padded on the left get the continuations that they get alone."""
    model, ids = small_decoder(impl.modern), tokens(4, 5)
    together = model.generate(ids, 6, key_padding_mask=torch.arange(5) < torch.arange(1, 5)[:, None])
    for row in range(4):
        assert together[row, row + 1 :].equal(model.generate(ids[None, row, row + 1 :], 6)[0])


@clause("modern.samples-at-its-temperature", formula="p = softmax(logits / temperature)", **ABOUT)
def test_sampling_follows_the_tempered_distribution(impl):
    """Above temperature 0, each token is drawn from the softmax of the logits divided by the temperature."""
    model, prompt, draws = small_decoder(impl.modern), tokens(1, 2), 4000
    for temperature in (0.5, 2.0):
        with seeded():
            drawn = model.generate(prompt.expand(draws, -1), 1, temperature)[:, -1]
        expected = (model(prompt).logits[0, -1] / temperature).softmax(-1) * draws
        assert ((drawn.bincount(minlength=19) - expected).abs() < 5 * expected.sqrt() + 1).all()


@clause("modern.refuses-bad-prompts", **ABOUT)
def test_bad_prompts_are_refused(impl):
    """`generate` refuses a negative count or temperature, a prompt with no batch axis and padding on the right."""
    generate, ids = small_decoder(impl.modern).generate, tokens(2, 3)
    assert_refuses("max_new_tokens is -1 and temperature 0.0, expected 0 or more", generate, ids, -1)
    assert_refuses("max_new_tokens is 1 and temperature -0.5, expected 0 or more", generate, ids, 1, -0.5)
    assert_refuses("ids has shape [3], expected [batch, length]", generate, ids[0], 0)
    mask = torch.tensor([[False, False, False], [False, False, True]])
    assert_refuses("a prompt ends in padding, expected padding on the left", generate, ids, 1, key_padding_mask=mask)
