"""A cache, a generation loop and a loss, each held to the module's own full pass.

Each experiment is made once, in `harness/laws/usage/`, which also names the cause of a difference.
"""

from functools import partial

from transformer_spec.core.clause import ANY, BLOCKS, MODEL, Broken, Need, NotRun, clause
from transformer_spec.core.compare import COARSE, assert_same
from transformer_spec.core.usage import Rule
from transformer_spec.spec.usage_subjects import SUBJECTS as SUBJECTS

of_usage = partial(clause, source="the module's own full pass", kinds=MODEL, slow=True)
of_a_cache = partial(of_usage, kinds=BLOCKS + MODEL, needs=[Need.CACHE])
of_a_loop = partial(of_usage, needs=[Need.GENERATION])
of_a_loss = partial(of_usage, needs=[Need.LOSS])


@of_a_cache(
    "cache.token-by-token",
    why="Training uses the full pass and generation the cache, so a difference shows only as worse text.",
    formula="step(x[t], cache of x[:t]) = forward(x)[t]",
    met_in="cache.py:Cache",
)
def test_a_cache_fed_token_by_token_gives_the_full_pass(subject, case):
    """Fed one token at a time, a cache gives the output of one full pass."""
    cached, full = subject.usage.observed(Rule.TOKEN_BY_TOKEN)
    assert_same(cached, full, COARSE)


@of_a_cache(
    "cache.uneven-chunks",
    why="A single new token needs no causal mask, so only a chunk shows a mask that is missing or misaligned.",
    met_in="translator.py:Translator.decode",
)
def test_a_cache_fed_in_chunks_gives_the_full_pass(subject, case):
    """Fed in chunks of any sizes, a cache gives the output of one full pass."""
    cached, full = subject.usage.observed(Rule.CHUNKS)
    assert_same(cached, full, COARSE)


@of_a_cache(
    "cache.keeps-padding-hidden",
    why="The mask must go on covering keys that are no longer among the inputs.",
    met_in="translator.py:Translator.decode",
)
def test_cached_padding_stays_hidden(subject, case):
    """Padding that the full pass hides stays hidden once its keys are in the cache."""
    cached, full = subject.usage.observed(Rule.PADDED_CACHE)
    assert_same(cached, full, COARSE)


@of_a_cache(
    "cache.past-a-window",
    why="A cache that drops or overwrites old keys is right until it is full.",
    met_in="cache.py:Cache",
)
def test_a_cache_holds_past_a_window(subject, case):
    """On a long input, and across the edge of a window, a cache gives the output of one full pass."""
    cached, full = subject.usage.observed(Rule.LONG_CACHE)
    assert_same(cached, full, COARSE)


@of_a_cache(
    "cache.second-prompt",
    why="A counter or a source that survives spoils every answer but the first, which is the one that gets tested.",
    met_in="cache.py:Cache",
)
def test_a_second_prompt_starts_afresh(subject, case):
    """Once the cache is new or emptied, a second prompt owes nothing to the first."""
    cached, full = subject.usage.observed(Rule.SECOND_PROMPT)
    assert_same(cached, full, COARSE)


@of_a_loop(
    "generation.greedy-is-argmax",
    why="Any other token was not the model's choice, however fluent the text looks.",
    formula="x[t + 1] = argmax forward(x[:t + 1])[t]",
    met_in="decoding.py:greedy_decode",
)
def test_greedy_generation_is_the_argmax_loop(subject, case):
    """Greedy generation appends the argmax of the full pass's last logits, and repeats."""
    generated, expected = subject.usage.observed(Rule.GREEDY)
    assert generated.equal(expected), f"it gives {generated.tolist()}, expected {expected.tolist()}"


@of_a_loop(
    "generation.limit-is-exact",
    why="One token more can overrun the table of positions, and a loop with no limit may never end.",
    met_in="decoding.py:greedy_decode",
)
def test_the_length_limit_is_exact(subject, case):
    """With no end token, a loop gives exactly as many tokens as its limit allows."""
    counts, asked = subject.usage.observed(Rule.LIMIT)
    assert counts.equal(asked), f"it gives {counts.tolist()}, expected {asked.tolist()}"


@of_a_loop(
    "generation.rows-stop-at-their-end",
    why="Rows end at different steps, and a test with one row shows nothing of that.",
    met_in="decoding.py:greedy_decode",
)
def test_each_row_stops_at_its_own_end_token(subject, case):
    """Each row stops at the first end token that it generates, and stays stopped."""
    words, expected = subject.usage.observed(Rule.END)
    assert words.equal(expected), f"it gives {words.tolist()}, expected {expected.tolist()}"


@of_a_loop(
    "generation.padded-row-equals-alone",
    why="Otherwise an answer depends on the length of the other prompts in the batch.",
    met_in="decoding.py:greedy_decode",
)
def test_a_padded_row_gets_what_it_gets_alone(subject, case):
    """A row in a padded batch gets the tokens that it gets alone."""
    padded, alone = subject.usage.observed(Rule.PADDED_PROMPTS)
    assert padded.equal(alone), f"it gives {padded.tolist()}, expected {alone.tolist()}"


@of_a_loop(
    "generation.calls-are-independent",
    why="A loop that does not empty its cache continues the previous text.",
    met_in="decoding.py:greedy_decode",
)
def test_a_second_call_owes_nothing_to_the_first(subject, case):
    """A prompt gets the same tokens after another call as before it."""
    later, first = subject.usage.observed(Rule.SECOND_CALL)
    assert later.equal(first), f"it gives {later.tolist()}, expected {first.tolist()}"


@of_a_loop(
    "generation.crop-keeps-the-newest",
    why="Fed the oldest, the model predicts the same token for ever.",
    met_in="modern/sampling.py:sample",
)
def test_cropping_keeps_the_newest_tokens(subject, case):
    """Past its context, a loop feeds the newest tokens, and returns them all."""
    generated, expected = subject.usage.observed(Rule.CROP)
    assert generated.equal(expected), f"it gives {generated.tolist()}, expected {expected.tolist()}"


@of_a_loop(
    "generation.beams-keep-the-best",
    why="A search with wrong scores or a stale cache still returns plausible text.",
    met_in="modern/sampling.py:beam_search",
)
def test_beam_search_keeps_the_best_continuations(subject, case):
    """Beam search keeps the continuations with the largest sums of log-probabilities, so at width 1 it is greedy."""
    found, expected = subject.usage.observed(Rule.BEAMS)
    assert found.equal(expected), f"it gives {found.tolist()}, expected {expected.tolist()}"


@of_a_loop(
    "sampling.draws-from-the-softmax",
    why="No single sample can show that the distribution is wrong.",
    met_in="modern/model.py:choose",
)
def test_a_token_is_drawn_from_the_softmax(subject, case):
    """With every option neutral, the token that is appended is drawn from the softmax of the last logits."""
    drawn, defined = subject.usage.observed(Rule.SAMPLING)
    assert_same(drawn, defined, COARSE)


@of_a_loop(
    "sampling.temperature-divides-logits",
    why="Applied any other way, a lower temperature can make the text more random.",
    formula="p = softmax(logits / temperature)",
    met_in="modern/model.py:choose",
)
def test_temperature_divides_the_logits(subject, case):
    """Tokens are drawn from the softmax of the logits over the temperature."""
    drawn, defined = subject.usage.observed(Rule.TEMPERATURE)
    assert_same(drawn, defined, COARSE)


@of_a_loop(
    "sampling.top-k-keeps-k",
    why="A filter that has no effect lets rare tokens through, and nothing fails.",
    met_in="modern/sampling.py:draw",
)
def test_top_k_keeps_the_k_likeliest(subject, case):
    """Top-k draws from each row's k likeliest tokens, in their proportions."""
    drawn, defined = subject.usage.observed(Rule.TOP_K)
    assert_same(drawn, defined, COARSE)


@of_a_loop(
    "sampling.top-p-keeps-the-nucleus",
    why="Without the token that crosses p, the nucleus holds less than p and may be empty.",
    met_in="modern/sampling.py:draw",
)
def test_top_p_keeps_the_nucleus(subject, case):
    """Top-p draws from the fewest likeliest tokens whose probability reaches p, in their proportions."""
    drawn, defined = subject.usage.observed(Rule.TOP_P)
    assert_same(drawn, defined, COARSE)


@of_a_loop(
    "sampling.min-p-keeps-the-likely",
    why="A threshold that ignores the largest probability cuts too much where the model is unsure.",
    met_in="modern/sampling.py:draw",
)
def test_min_p_keeps_what_is_likely_enough(subject, case):
    """Min-p draws from the tokens whose probability is at least p times the largest, in their proportions."""
    drawn, defined = subject.usage.observed(Rule.MIN_P)
    assert_same(drawn, defined, COARSE)


@of_a_loop(
    "sampling.penalty-lowers-repeats",
    why="Dividing a negative logit raises it.",
    met_in="modern/sampling.py:penalise",
)
def test_a_repetition_penalty_lowers_every_repeat(subject, case):
    """A repetition penalty makes each token that has occurred less likely."""
    drawn, defined = subject.usage.observed(Rule.PENALTY)
    assert_same(drawn, defined, COARSE)


@of_a_loss(
    "loss.is-next-token-cross-entropy",
    why="A loss that is shifted twice, or taken from probabilities, still falls during training.",
    formula="mean(-log softmax(logits[t])[x[t + 1]])",
    met_in="translator.py:translation_loss",
)
def test_the_loss_is_the_cross_entropy_of_the_next_token(subject, case):
    """The loss is the cross-entropy of each position's logits against the next token, shifted once, inside or by
    the caller.
    """
    loss, defined = subject.usage.observed(Rule.LOSS)
    assert_same(loss, defined, COARSE)


@of_a_loss(
    "loss.ignored-labels-do-not-count",
    why="Otherwise the loss, and so the step size, depends on how much of a batch is padding.",
    met_in="translator.py:translation_loss",
)
def test_ignored_labels_are_in_neither_sum_nor_count(subject, case):
    """An ignored label is in neither the loss's sum nor its count."""
    loss, defined = subject.usage.observed(Rule.IGNORED)
    assert_same(loss, defined, COARSE)


@of_a_loss(
    "loss.every-label-weighs-the-same",
    why="A loss that is taken in chunks to save memory is right on a short test, and favours the last chunk.",
    met_in="translator.py:translation_loss",
)
def test_the_loss_is_the_mean_over_many_labels_too(subject, case):
    """On more than a thousand labels, the loss is still their mean cross-entropy."""
    loss, defined = subject.usage.observed(Rule.MANY_LABELS)
    assert_same(loss, defined, COARSE)


@of_a_loss(
    "loss.mask-hides-labels",
    why="Otherwise a chat model is trained on its prompts too.",
    met_in="translator.py:translation_loss",
)
def test_labels_under_the_loss_mask_do_not_count(subject, case):
    """Where a `loss_mask` is 0, other labels give the same loss."""
    changed, before = subject.usage.observed(Rule.LOSS_MASK)
    assert_same(changed, before, COARSE)


@of_a_loss(
    "loss.has-its-gradient",
    why="A detached loss has the right value and trains the head alone. A constant auxiliary term trains nothing.",
    met_in="translator.py:translation_loss",
)
def test_the_loss_has_the_gradient_of_its_formula(subject, case):
    """The loss has the gradient of its cross-entropy, and any further term adds a gradient of its own."""
    gradient, defined = subject.usage.observed(Rule.LOSS_GRADIENT)
    assert_same(gradient, defined, COARSE)


@clause(
    "precision.holds-in-its-own-dtype",
    source="torch.nn",
    why="Float64 hides mixed dtypes, overflows and positions that were rounded.",
    met_in="positions.py:sinusoids",
    kinds=ANY,
    needs=[Need.OWN_DTYPE],
    slow=True,
)
def test_a_module_runs_in_the_dtype_that_it_came_in(subject, case):
    """In its own dtype and with torch's own kernels, a module runs, stays finite, and keeps its positions exact."""
    if findings := subject.own_dtype().findings:
        raise Broken(*findings)
    if not subject.own_dtype().exercised:
        raise NotRun("no such call could be made here")
