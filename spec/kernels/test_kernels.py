"""An attention function equals `scaled_dot_product_attention`, on the inputs where wrong ones hide."""

import itertools
import math
from dataclasses import replace
from functools import partial

import torch

from transformer_spec.calling.kernel import MASKS, Meaning, Problem, canonical, laid_out, scale_of
from transformer_spec.calling.kernel_search import LENGTHS as TELLING
from transformer_spec.calling.kernel_search import ignores_scores
from transformer_spec.core.clause import Broken, NotRun, Undecided, clause
from transformer_spec.core.compare import difference
from transformer_spec.laws import kernels as causes
from transformer_spec.laws.kernels import error_of, first_wrong, observed, problems
from transformer_spec.tracing.ops import REFUSALS

law = partial(clause, source="Dao et al., FlashAttention-2 §3.1", met_in="modern/tiled.py:tiled_attention")
LENGTHS = 1, 2, 3, 4, 5, 8, 9, 16, 17, 31, 32, 33, 48, 64, 65, 100, 128, 129, 256, 257
SOME = 7, 32, 67, 128
ROUNDING = 1e-2  # a step in half precision does no more, and a lost key does


def hold(kernel, cause, detail, tried):
    if wrong := first_wrong(kernel, tried):
        raise Broken(cause.seen(detail, observed(*wrong)))


def needs(kernel, role):
    if not kernel.takes(role):
        raise NotRun(f"it has no argument for {'packed documents' if role == 'starts' else f'a {role}'}")


def understood(readings, tried, what):
    """The first reading of an argument under which the kernel is right on some small problem."""
    for problem in tried:
        for reading in (each for each in readings if error_of(each, problem) == 0):
            return reading
    raise Undecided(causes.UNREAD.seen(what))


@law("kernel.follows-the-scores", why="The mean of the values passes a loose tolerance on small scores.")
def test_the_result_depends_on_queries_and_keys(kernel):
    """Other queries or keys give another result."""
    for problem in (each for each in problems(kernel, TELLING) if error_of(kernel, each) is not None):
        if ignores_scores(kernel, problem):
            raise Broken(causes.BLIND.seen("", "Observed: with either negated, the result has the same bits."))
        return


@law("kernel.any-length", why="A test on one whole tile sees neither the last tile nor the step between two.")
def test_it_is_right_at_every_length(kernel):
    """It equals torch at lengths around each power of two, up to past twice its stated tile."""
    tiles = [each.default for each in kernel.signature.parameters.values() if type(each.default) is int]
    lengths = sorted({*LENGTHS, *(n * tile + 1 for tile in tiles for n in (1, 2) if 128 < tile <= 1024)})
    if not (wrong := first_wrong(kernel, problems(kernel, lengths, causal=False))):
        return
    errors = [error_of(kernel, each) or 0 for each in problems(kernel, lengths, causal=False)]
    if max(errors) < ROUNDING:
        raise Broken(causes.ROUNDS.seen(f"off by up to {max(errors):.1g} at any length", observed(*wrong)))
    last = wrong[0].q.size(2)
    untried = range(max(each for each in (0, *lengths) if each < last) + 1, last + 1)
    problem, error = first_wrong(kernel, problems(kernel, untried[:64], causal=False)) or wrong
    shortest, whole = problem.q.size(2), Problem.of(2 ** max(7, (2 * last - 3).bit_length()), width=kernel.width)
    cause = causes.BETWEEN_TILES if error_of(kernel, whole) else causes.LAST_TILE
    raise Broken(cause.seen(f"from length {shortest} on", observed(problem, error)))


@law("kernel.causal", why="A mask by tile is right on the diagonal's first row, and a model still trains with it.")
def test_the_causal_flag_hides_the_future(kernel):
    """With its causal flag, each query sees the keys up to its own position and no others."""
    needs(kernel, "causal")
    if wrong := first_wrong(kernel, problems(kernel, LENGTHS, causal=True)):
        detail = f"under its causal flag, from length {wrong[0].q.size(2)} on"
        raise Broken(causes.ARGUMENT.seen(detail, observed(*wrong)))


@law("kernel.scale", why="A scale that is fixed for heads of 64 is right until the model grows.")
def test_scores_are_scaled_once(kernel):
    """Scores are divided by the root of the width, or multiplied by the scale that is given."""
    if kernel.meaning.scale != Meaning().scale:
        factor = scale_of(Problem.of(1, width=kernel.width), kernel.meaning)
        detail = f"multiplied by {factor:.3g} at width {kernel.width}, and not by {kernel.width**-0.5:.3g}"
        raise Broken(
            causes.SCALE.seen("not scaled" if factor == 1 else detail, "Confirmed: torch then gives the same.")
        )
    tried = [*problems(kernel, SOME[:2]), *(each for n in (32, 64) for each in problems(kernel, SOME[:2], width=n))]
    fixed = kernel.meant(scale=(kernel.width**-0.5, 0))
    if (wrong := first_wrong(kernel, tried)) and error_of(fixed, wrong[0]) == 0:
        raise Broken(causes.SCALE.seen(f"scaled for width {kernel.width} at every width", observed(*wrong)))
    if kernel.takes("scale"):
        hold(kernel, causes.SCALE, "not multiplied by the scale that is given", problems(kernel, SOME, scale=0.4))


@law("kernel.extreme-scores", why="Scores grow during training, and exp(89) is infinite in float32.")
def test_it_is_right_wherever_the_scores_lie(kernel):
    """It equals torch when all scores are huge or very negative, and when the maximum comes first or last."""
    size = 24 if kernel.dtype.itemsize < 4 else 200 if kernel.dtype == torch.float32 else 900
    shifts = {
        "on very large scores": lambda n: torch.ones(n),
        "on very negative scores": lambda n: -torch.ones(n),
        "when the maximum comes late": lambda n: (torch.arange(n) >= n - 2).double(),
        "when the maximum comes early": lambda n: (torch.arange(n) < 2).double(),
    }

    def shifted(problem, shift):
        q, k = problem.q.clone(), problem.k.clone()
        q[..., 0], k[..., 0] = 32, shift(k.size(2)) * size / 32 / scale_of(problem, kernel.meaning)
        return replace(problem, q=q, k=k)

    for detail, shift in shifts.items():
        hold(kernel, causes.EXTREME, detail, (shifted(each, shift) for each in problems(kernel, SOME)))


@law("kernel.any-shape", why="One row, one head and a width of 64 hide a wrong stride.")
def test_it_is_right_with_several_rows_heads_and_widths(kernel):
    """It equals torch with several rows and heads, and at other widths."""
    batch = 1 if kernel.layout == "bl h d" else 3  # its rows are packed documents
    hold(kernel, causes.SHAPES, "with several rows and heads", problems(kernel, SOME[:3], batch=batch, heads=2))
    for width in (each for each in (8, 24, 128) if error_of(kernel, Problem.of(32, width=each)) is not None):
        hold(kernel, causes.SHAPES, f"at width {width}", problems(kernel, SOME[:2], width=width))
    wider = [replace(each, v=each.v.repeat(1, 1, 1, 2)) for each in problems(kernel, SOME[:2])]
    if error_of(kernel, wider[0]) not in (None, math.inf):
        hold(kernel, causes.SHAPES, "with values that are wider than the keys", wider)


@law("kernel.grouped-keys", source="torch's enable_gqa", why="With one key head, every order of the groups is right.")
def test_neighbouring_heads_share_a_key_head(kernel):
    """Given fewer key heads, query head h reads key head h // group."""
    if kernel.layout in ("bh l d", "l d"):
        raise NotRun("it has no axis for the heads")
    grouped = [*problems(kernel, SOME[:2], heads=6, key_heads=2, batch=1 + (kernel.layout != "bl h d"))]
    if (wrong := first_wrong(kernel, grouped)) and wrong[1] == math.inf:
        raise NotRun("it reads past the keys, so it was not written for fewer of them")
    hold(kernel, causes.SHAPES, "with 6 query heads on 2 key heads", grouped)


@law("kernel.unequal-lengths", why="Decoding has one query and many keys.")
def test_it_is_right_with_more_keys_than_queries(kernel):
    """It equals torch with other numbers of queries and keys. A causal mask starts at one end, always the same."""
    if kernel.takes("starts") and kernel.layout == "bl h d":
        raise NotRun("its queries and keys are packed alike")
    tried = [each for pair in ((5, 9), (1, 40), (33, 70), (64, 128)) for each in problems(kernel, pair[:1], pair[1])]
    tried += [] if kernel.meaning.is_causal or kernel.meaning.own_window else problems(kernel, [40], 17, causal=False)
    if not first_wrong(kernel.meant(from_the_end=True), tried):
        return
    if all(reads_only_the_first_keys(kernel, each) for each in tried if each.k.size(2) > each.q.size(2)):
        raise Broken(causes.SELF_ONLY.seen())
    hold(kernel, causes.UNEQUAL, "", tried)


def reads_only_the_first_keys(kernel, problem):
    cut = replace(problem, k=problem.k[:, :, : problem.q.size(2)], v=problem.v[:, :, : problem.q.size(2)])
    return error_of(kernel, problem) is None or difference(kernel(problem).cpu(), kernel.expected(cut)) < ROUNDING


@law("kernel.window", why="A tile that is skipped by its first row hides keys from its last.")
def test_a_window_reaches_equally_far_at_every_length(kernel):
    """A window of w shows the keys up to a distance of w - 1, or of w, at every length."""
    needs(kernel, "window")
    readings = [kernel.meant(reach=reach, is_one_sided=side) for reach in (-1, 0) for side in (False, True)]
    small = [*problems(kernel, (4, 16, 64), window=2, causal=False), *problems(kernel, (4, 16, 64), window=2)]
    if error_of(kernel.meant(reach=1 << 20), small[-1]) == 0:
        raise Broken(causes.ARGUMENT.seen("under a window, which has no effect", "Observed with a window of 2."))
    reading, causal = understood(readings, small, "Its window"), kernel.takes("causal")
    only = {"causal": True} if causal and error_of(kernel.meant(reach=1 << 20), small[0]) == 0 else {}
    for window in 3, 16, 40:
        hold(reading, causes.ARGUMENT, f"under a window of {window}", problems(kernel, SOME, window=window, **only))


@law("kernel.mask", why="With left padding, the first tile is all hidden, and its maximum is -inf.")
def test_a_mask_hides_its_keys_in_every_tile(kernel):
    """A mask hides its keys on the left, on the right and in between."""
    needs(kernel, "mask")

    def masked(lengths, seen):
        for problem in problems(kernel, lengths, heads=2, causal=False):
            positions = torch.arange(problem.k.size(2))
            yield replace(problem, mask=(seen(positions / len(positions)) | (positions == 0) & is_causal)[None])

    is_causal, readings = kernel.meaning.is_causal, [kernel.meant(mask=each) for each in MASKS]
    reading = understood(readings, [*masked(TELLING[:3], lambda at: (at * 8).long() % 3 != 1)], "Its mask")
    for seen in (lambda at: at < 0.4), (lambda at: at > 0.6), (lambda at: (at < 0.1) | (at > 0.8)):
        hold(reading, causes.ARGUMENT, "under a mask", masked(SOME, seen))
    for problem in masked(SOME[:2], lambda at: at < 0.9) if reading.meaning.mask[1] == "added" else ():
        bias, scale = problem.k[:1, 0, :, 0].abs(), scale_of(problem, kernel.meaning)
        if error := error_of(reading, biased := replace(problem, bias=bias)):
            slipped = reading.expected(replace(problem, bias=bias * scale))
            if difference(reading(biased).cpu(), slipped) < ROUNDING:
                raise Broken(causes.BIAS_SCALED.seen("", observed(problem, error)))


@law("kernel.documents", source="cu_seqlens in FlashAttention", why="Documents of whole tiles hide a leak.")
def test_a_packed_document_equals_itself_alone(kernel):
    """Each packed document gives what it gives alone, wherever it begins in a tile."""
    needs(kernel, "starts")
    for documents in (3, 5), (1, 40, 16, 7), (70, 2, 65):
        hold(kernel, causes.DOCUMENTS, "", problems(kernel, [sum(documents)], heads=2, documents=documents))


@law("kernel.strides", why="Heads that are split off a projection are a view, and a test's tensors are not.")
def test_a_view_gives_what_its_copy_gives(kernel):
    """Tensors that are not contiguous give the same result."""
    hold(kernel, causes.STRIDES, "its inputs", problems(kernel, SOME[:2], heads=3, is_view=True))


@law("kernel.log-sum", why="Split keys are merged by it, and the backward pass recomputes its weights from it.")
def test_a_number_for_each_query_is_the_log_of_its_sum(kernel):
    """A further result that equals the score of a single key is each query's log-sum-exp, or else its maximum."""
    single, *others = (Problem.of(length, width=kernel.width) for length in (1, *SOME))

    def is_given(problem, statistic, base):
        inputs = [each[0] if kernel.layout == "l d" else each for each in kernel.inputs(problem)]
        _, *more = kernel.results(problem, inputs)
        due = statistic(kernel.scores(problem), -1).flatten() / math.log(base)
        return any(each.numel() == len(due) and difference(each.cpu().flatten(), due) < ROUNDING for each in more)

    bases = [base for base in (math.e, 2) if error_of(kernel, single) == 0 and is_given(single, torch.logsumexp, base)]
    if not bases:
        raise NotRun("it returns no such number")
    for problem in (each for each in others if error_of(kernel, each) == 0):
        if not any(is_given(problem, statistic, bases[0]) for statistic in (torch.logsumexp, torch.amax)):
            raise Broken(causes.LOG_SUM.seen("", f"Observed with {problem.k.size(2)} keys. With one it is right."))


def with_each_option(kernel):
    """Problems, each with a reading under which the forward pass is right. A backward pass repeats every mask."""
    window = {"window": 16} if kernel.takes("window") else {}
    tried = [
        *problems(kernel, [*SOME, LENGTHS[-1]], heads=2),
        *problems(kernel, [33], 70),
        *problems(kernel, [67], **window),
    ]
    tried += problems(kernel, [32], heads=6, key_heads=2) if kernel.layout not in ("bh l d", "l d") else ()
    tried += problems(kernel, [32], scale=0.4) if kernel.takes("scale") else ()
    tried += problems(kernel, [64], documents=(1, 40, 16, 7)) if kernel.takes("starts") else ()
    tried += problems(kernel, [67], mask=(torch.arange(67) % 3 != 1)[None]) if kernel.takes("mask") else ()
    readings = [kernel.meant(from_the_end=True), *(kernel.meant(mask=each) for each in MASKS)]
    readings += [kernel.meant(reach=reach, is_one_sided=side) for reach in (-1, 0) for side in (False, True)]
    for problem in tried:
        is_open = problem.window or problem.mask is not None or problem.q.size(2) != problem.k.size(2)
        right = (each for each in [kernel, *(readings if is_open else ())] if error_of(each, problem) == 0)
        yield from ((each, problem) for each in itertools.islice(right, 1))


def gradients(kernel, problem, is_view):
    """Its own and torch's, by input."""
    upstream = Problem.of(problem.q.size(2) + 1, 0, problem.q.size(3), *problem.q.shape[:2]).v[:, :, 1:]
    inputs, exact = (
        [each.requires_grad_() for each in side] for side in (kernel.inputs(problem), kernel.rounded(problem))
    )
    output = kernel(problem, inputs)
    laid = laid_out(upstream, kernel.layout).to(output)
    laid = laid.transpose(-2, -3).contiguous().transpose(-2, -3) if is_view else laid.contiguous()
    own = torch.autograd.grad(
        output, inputs, canonical(laid, kernel.layout, *upstream.shape[:2]), materialize_grads=True
    )
    due = torch.autograd.grad(kernel.expected(problem, exact), exact, upstream)
    own = (canonical(each.cpu(), kernel.layout, *like.shape[:2]) for each, like in zip(own, due, strict=True))
    return zip("qkv", own, due, strict=True)


@law("kernel.gradients", why="A wrong backward pass still lowers the loss.", formula="dS = P (dP - rowsum(dO O))")
def test_its_gradients_are_torchs(kernel):
    """The gradients of Q, K and V equal torch's under each option, also when that of the output is a view."""
    tried = False
    for is_view, (reading, problem) in itertools.product((False, True), with_each_option(kernel)):
        try:
            found = [*gradients(reading, problem, is_view)] if not kernel.is_numpy else []
        except REFUSALS:
            continue
        for name, own, due in found:
            tried = True
            if (error := difference(own, due)) <= 10 * reading.tolerance(problem):
                continue
            evidence = observed(problem, error).replace("the result", f"d{name}")
            if is_view:
                raise Broken(causes.STRIDES.seen("the gradients of its output", evidence))
            lacks = difference(own * scale_of(problem, kernel.meaning), due) <= 10 * kernel.tolerance(problem)
            raise Broken(causes.GRADIENT.seen(f"d{name} {'lacks the scale' if lacks else 'is wrong'}", evidence))
    if not tried:
        raise NotRun("it has no backward pass")


@law("kernel.leaves-no-trace", why="Scaling Q in place is right once.")
def test_a_call_changes_neither_its_inputs_nor_a_later_call(kernel):
    """The inputs stay as they were, and so does an earlier result. The same call later gives the same."""
    for problem in (each for each in problems(kernel, (32, 128), heads=2) if error_of(kernel, each) is not None):
        first = kernel(problem, inputs := kernel.inputs(problem))
        for name, now, then in zip("QKV", inputs, kernel.inputs(problem), strict=True):
            if not torch.equal(now, then):
                raise Broken(causes.STATE.seen(f"overwrites {name}", "Observed after one call."))
        kept = first.clone()
        error_of(kernel, replace(problem, v=-problem.v)), error_of(kernel, Problem.of(64, width=kernel.width))
        if not torch.equal(first, kept) or difference(kernel(problem), kept) > kernel.tolerance(problem):
            raise Broken(causes.STATE.seen("changes the result of another", "Observed with other calls in between."))


@law("kernel.half-precision", why="A sum of exponentials in float16 overflows at 65,504.")
def test_in_float16_it_stays_near_plain_attention(kernel):
    """In float16, its result is finite and within a few times the error of plain attention."""
    half = replace(kernel, dtype=torch.float16)
    if (wrong := first_wrong(half, problems(half, SOME))) and wrong[1] > 4 * half.tolerance(wrong[0]):
        raise Broken(causes.HALF.seen("", observed(*wrong)))
