"""Images, sounds, conditions and windows: what Transformers of other families must do."""

import contextlib
import itertools
import math
from dataclasses import dataclass, replace
from inspect import Parameter

import torch
import torch.nn.functional as F
from torch import nn

from transformer_spec.calling import names
from transformer_spec.core.case import Case, Sizes
from transformer_spec.core.causes import OTHER_DESIGN
from transformer_spec.core.clause import BLOCKS, MODULE, Broken, Need, NotRun, Undecided, clause
from transformer_spec.core.compare import COARSE, EXACT, difference
from transformer_spec.core.subject import Subject
from transformer_spec.laws import families
from transformer_spec.reading.masks.causes import UNREAD
from transformer_spec.spec.subjects import build
from transformer_spec.tracing.ops import REFUSALS, defined_at

PLANE, WINDOW = (4, 6), 2


def windowed(shape, sizes, seed):
    """The tutorial's encoder layer on a plane, in shifted windows of 2 x 2 that are cut at its edges."""
    layer = build("encoder_layer", shape, Sizes(sizes.batch, math.prod(PLANE)), seed)
    window = (torch.cartesian_prod(*map(torch.arange, PLANE)) + 1) // WINDOW
    apart = (window[:, None] != window).any(-1)

    def call(case):
        return layer.call(case.with_masks(pairs={"self": apart.to(case.x.device)}))

    return replace(layer, kind="module", call=call, design=None, padded=(), paired=(), plane=PLANE)


@dataclass
class Denoiser(Subject):
    """Its pixels are patches, a timestep shifts them, and they attend to a padded text."""

    def case(self, seed=0, sizes=None, masked=True):
        generator, width = torch.Generator().manual_seed(seed), self.widths["x"]
        image, text = (torch.randn(3, *each, generator=generator).double() for each in ((width, *PLANE), (5, width)))
        inputs = {"x": image, "t": torch.arange(3), "text": text, "text_mask": torch.zeros(3, 5, dtype=torch.bool)}
        return Case({name: each.to(self.device) for name, each in inputs.items()}, seed=seed)


def denoiser(shape, sizes, seed):
    layer = build("decoder_layer", shape, sizes, seed)

    def call(case, through_the_layer=True):
        x = case.x.flatten(2).mT + case.inputs["t"][:, None, None] * torch.arange(shape.width).to(case.x).cos()
        given = Case({"x": x, "memory": case.inputs["text"]}, {"memory": case.inputs["text_mask"]})
        return (layer.call(given) if through_the_layer else x).mT.unflatten(2, PLANE)

    return Denoiser(
        nn.Sequential(layer.module),
        "module",
        call,
        {"x": shape.width},
        arguments={name: name for name in ("t", "text", "text_mask")},
        results=lambda case: [call(case)],
        bypassed=lambda case: call(case, through_the_layer=False),
    )


@dataclass
class Listener(Subject):
    """It is told the length of each row."""

    def case(self, seed=0, sizes=None, masked=True):
        x = torch.randn(3, 6, self.widths["x"], generator=torch.Generator().manual_seed(seed)).double()
        return Case({"x": x.to(self.device), "lengths": torch.tensor([6, 4, 5], device=self.device)}, seed=seed)


def listener(shape, sizes, seed):
    layer = build("encoder_layer", shape, sizes, seed)

    def call(case):
        padding = torch.arange(case.x.size(1), device=case.x.device) >= case.inputs["lengths"][:, None]
        return layer.call(Case({"x": case.x}, {"x": padding}))

    return Listener(nn.Sequential(layer.module), "module", call, {"x": shape.width}, arguments={"lengths": "lengths"})


def speech(shape, sizes, seed):
    """Each position is a frame of samples, and its mask has an entry for each sample."""
    layer, frames = build("encoder_layer", shape, sizes, seed), 8

    def call(case, values=None):
        padding = {"x": values["attention_mask"].view(len(case.x), frames, -1)[..., 0] == 0} if values else {}
        return layer.call(Case({"x": case.x}, padding))

    options = {"attention_mask": Parameter("attention_mask", Parameter.KEYWORD_ONLY, default=None)}
    subject = Subject(nn.Sequential(layer.module), "module", call, {"x": shape.width}, sizes=Sizes(sizes.batch, frames))
    return replace(subject, options=options, call_with=call, samples=(frames * shape.width,), device=layer.device)


def two_streams(shape, sizes, seed):
    """An image and a text, joined into one row."""
    layer = build("encoder_layer", shape, sizes, seed)

    def results(case):
        both = torch.cat([case.inputs["memory"], case.x], 1)
        return layer.call(Case({"x": both})).split([case.sizes.memory_length, case.sizes.length], 1)

    widths = dict.fromkeys(("x", "memory"), shape.width)
    subject = Subject(nn.Sequential(layer.module), "module", lambda case: results(case)[1], widths)
    return replace(subject, results=results, joined=dict.fromkeys(widths, True), device=layer.device)


SUBJECTS = {"windowed": windowed, "denoiser": denoiser, "listener": listener, "speech": speech, "joint": two_streams}


@clause(
    "condition.each-has-an-effect",
    source="Peebles and Xie, DiT §3.2",
    why="A denoiser that never sees its timestep, or its text, still lowers its loss.",
    met_in="decoder.py:TransformerDecoderLayer.forward",
    kinds=MODULE,
    needs=[Need.ARGUMENTS],
    slow=True,
)
def test_another_condition_gives_another_output(subject, case):
    """A row that gets another row's timestep, label or text gives another output."""
    named = {stream: name for stream, name in subject.arguments.items() if names.IS_CONDITION(name)}
    donors = [1] + [0] * (len(case.x) - 1)  # no mere exchange, which a mean over the batch would not show
    others = {stream: case.inputs[stream][donors] for stream in named}
    others = {stream: other for stream, other in others.items() if not other.equal(case.inputs[stream])}
    if not others:
        raise NotRun("it takes no condition that differs from row to row")
    with torch.no_grad():
        first = subject.results(case.map_inputs(torch.clone))
        for stream, other in others.items():
            second = subject.results(case.map_inputs(torch.clone).with_inputs(**{stream: other}))
            if all(difference(*pair) <= EXACT for pair in zip(first, second, strict=True)):
                evidence = "Observed: each row may get that of another, and every output stays the same."
                raise Broken(families.NO_EFFECT.seen(f"`{named[stream]}`", evidence, [defined_at(subject.module)]))


@clause(
    "mask.given-padding-is-invisible",
    source="Vaswani et al. §3.2.3",
    why="A text's mask is easily left out of cross-attention, and a convolution or a norm reads past any mask.",
    met_in="decoder.py:TransformerDecoderLayer.forward",
    kinds=MODULE,
    needs=[Need.ARGUMENTS],
    slow=True,
)
def test_what_a_given_mask_hides_reaches_no_output(subject, case):
    """Under a mask that a call takes beside some input, what stands at a padded position changes no other output."""
    tried = False
    for stream, name in subject.arguments.items():
        mask = case.inputs[stream]
        if not (names.IS_PADDING_MASK(name) and mask.ndim == 2 and mask.size(1) > 3):
            continue
        beside = [other for other, x in case.inputs.items() if other != stream and x.shape[:2] == mask.shape]
        last = (torch.arange(mask.size(1)) == mask.size(1) - 1).expand_as(mask).to(mask.device)
        masked = [case.with_inputs(**{stream: each.to(mask.dtype)}) for each in (last, ~last)]  # in either sense
        gaps = [pull_of_the_last(subject, each, other) for other in beside for each in masked]
        if not gaps or None in gaps or not any(gaps) or mask.is_floating_point() and mask.min() < 0:
            continue
        tried = True
        if min(gaps) > EXACT:
            evidence = f"Observed: other values at a padded position move the output by {min(gaps):.2g}."
            raise Broken(families.PADDING_SEEN.seen(f"`{name}`", evidence, [defined_at(subject.module)]))
    if not tried:
        raise NotRun("it takes no mask beside an input of that length")


@clause(
    "mask.what-lies-past-a-length-is-invisible",
    source="Gulati et al., Conformer §2.2",
    why="A mask keeps padding out of attention, and a convolution over the positions lets it in again.",
    met_in="masks.py:merge_masks",
    kinds=MODULE,
    needs=[Need.ARGUMENTS],
    slow=True,
)
def test_what_lies_past_a_rows_length_reaches_none_of_its_outputs(subject, case):
    """Given each row's length, other values past it change no output before it."""
    named = [stream for stream, name in subject.arguments.items() if names.IS_LENGTHS(name)]
    if len(named) != 1 or case.inputs[named[0]].ndim != 1 or case.inputs[named[0]].is_floating_point():
        raise NotRun("it takes no lengths")
    (stream,), length = named, case.x.size(1)
    if case.x.ndim != 3 or not case.x.is_floating_point() or int(case.inputs[stream].max()) != length:
        raise NotRun("its lengths are not those of its first input")
    lengths = torch.full_like(case.inputs[stream], length)
    lengths[-1] = kept = length // 2
    changed = case.x.clone()
    changed[-1, kept:] += case.noise(changed)[-1, kept:]
    with torch.no_grad():
        one, other = (subject(case.with_inputs(x=x.clone(), **{stream: lengths})) for x in (case.x, changed))
    if one.shape[:2] != case.x.shape[:2]:
        raise NotRun("its output has other positions than its input")
    if (gap := difference(other[-1, :kept], one[-1, :kept])) > EXACT:
        evidence = f"Observed: other values past a row's length move its output by {gap:.2g}."
        raise Broken(
            families.PADDING_SEEN.seen(f"`{subject.arguments[stream]}`", evidence, [defined_at(subject.module)])
        )


@clause(
    "mask.padded-samples-are-invisible",
    source="Baevski et al., wav2vec 2.0 §2",
    why="A norm over time reads the padding of a sound before any attention can hide it.",
    met_in="masks.py:merge_masks",
    kinds=MODULE,
    needs=[Need.OPTIONS, Need.SAMPLES],
    slow=True,
)
def test_the_padding_of_a_sound_reaches_none_of_its_frames(subject, case):
    """Under a mask that hides the second half of a sound, other samples in its last quarter change no early output."""
    if not (masks := [*filter(names.IS_PADDING_MASK, subject.options)]):
        raise NotRun("it takes no mask")
    for name in masks:
        pulls = [each for axis in range(len(subject.samples)) for each in pulls_of_the_end(subject, case, name, axis)]
        if not pulls:
            raise Undecided(UNREAD.seen(f"`{name}`"))
        if all(masked == plain for masked, plain in pulls):
            raise NotRun(f"`{name}` changes nothing")
        if (gap := min(masked for masked, _ in pulls)) > EXACT:
            evidence = f"Observed: other samples under the mask move the early outputs by {gap:.2g}."
            raise Broken(families.PADDING_SEEN.seen(f"`{name}`", evidence, [defined_at(subject.module)]))


def pulls_of_the_end(subject, case, name, axis):
    """On the early outputs, with each mask that runs and with none, if that axis of a row is time."""
    length = subject.samples[axis]
    time = torch.arange(length, device=case.x.device)
    is_real = (time < length // 2).expand(len(case.x), -1)
    is_late = torch.zeros(subject.samples, device=case.x.device).index_fill(axis, time[length - length // 4 :], 1)
    is_late = F.pad(is_late.flatten(), (0, case.x[0].numel() - is_late.numel())).view_as(case.x[0])
    changed = case.with_inputs(x=case.x + case.noise(case.x) * is_late)

    def pull(**mask):
        with torch.no_grad():
            one, other = (subject.call_with(each.map_inputs(torch.clone), mask) for each in (case, changed))
        early = slice(max(one.size(1) // 4, 1) if one.ndim == 3 else None)
        return difference(one[:, early], other[:, early])

    plain = pull()
    for mask in is_real.long(), is_real, ~is_real:
        with contextlib.suppress(*REFUSALS):
            yield pull(**{name: mask}), plain


@clause(
    "streams.each-position-keeps-its-own",
    source="Esser et al., Stable Diffusion 3 §4",
    why="Streams that are joined in one order and cut in another have the right shapes, and the model still trains.",
    formula="f(x, reordered text) = (f(x, text) of x, reordered f(x, text) of text)",
    met_in="encoder.py:TransformerEncoderLayer.forward",
    kinds=MODULE,
    needs=[Need.STREAMS],
    slow=True,
)
def test_reordering_one_stream_reorders_its_results_alone(subject, case):
    """Where a stream has no positions, another order of it changes nothing but the order of its own results."""
    case = case.rows([0, 0])
    shapes = [case.inputs[stream].shape for stream in subject.joined]

    def results(**changes):
        with torch.no_grad():
            returned = subject.results(case.with_inputs(**changes).map_inputs(torch.clone))
        return [each for each in returned if each.shape in shapes]

    plain = results()
    places, gaps = [defined_at(subject.module)], []
    for stream, has_no_order in subject.joined.items():
        x = case.inputs[stream]
        rolled = zip(plain, results(**{stream: x.roll(1, 1)}), strict=True)
        gaps.append(max(min(difference(after, before.roll(by, 1)) for by in (0, 1)) for before, after in rolled))
        if has_no_order and gaps[-1] > COARSE:
            evidence = f"Observed: another order of one stream moves a result by {gaps[-1]:.2g}."
            raise Broken(families.STREAMS_MIXED_UP.seen("", evidence, places))
        if min(map(difference, plain, results(**{stream: x + case.noise(x)}))) <= EXACT:
            raise Undecided(OTHER_DESIGN.seen("a mask between its two streams", "", places))
    if min(gaps) > COARSE:
        raise Undecided(OTHER_DESIGN.seen("positions of its own in both of its streams", "", places))


def pull_of_the_last(subject, case, stream):
    """On the other outputs, as it holds the second position's values or the third's. None if that cannot be told."""
    x, outputs = case.inputs[stream], []
    for source in 1, 2:
        changed = torch.cat([x[:, :-1], x[:, source, None]], 1)
        try:
            with torch.no_grad():
                outputs.append(subject(case.map_inputs(torch.clone).with_inputs(**{stream: changed})).nan_to_num())
        except REFUSALS:
            return None
    if outputs[0].shape[:2] == x.shape[:2]:
        return difference(*(each[:, :-1] for each in outputs))
    return None if stream == "x" else difference(*outputs)


@clause(
    "patches.come-back-where-they-were-taken",
    source="Peebles and Xie, DiT §3.2",
    why="Patches that are put back in another order still train, and on a square image nothing raises.",
    formula="unpatchify(patchify(image)) keeps each pixel's place",
    met_in="encoder.py:TransformerEncoderLayer.forward",
    kinds=MODULE,
    needs=[Need.BYPASS],
    slow=True,
)
def test_a_pixel_reaches_its_own_place(subject, case):
    """With the layers passed over, a change to one pixel of the input shows at that pixel of the output."""
    with torch.no_grad():
        output, sides = subject.bypassed(case.map_inputs(torch.clone)), case.x.shape[2:]
        if len(sides) < 2 or output.shape[2:] != sides:
            raise NotRun("it does not turn an image into one of the same size")
        for pixel in itertools.product(*({0, side // 3, side - 1} for side in sides)):
            nudged = case.map_inputs(torch.clone)
            nudged.x[(..., *pixel)] += case.noise(nudged.x[(..., *pixel)])
            moved = (subject.bypassed(nudged) - output).abs().amax((0, 1)) > EXACT
            if moved.any() and not moved[pixel]:
                evidence = f"Observed: pixel {list(pixel)} moves {moved.nonzero()[0].tolist()}, and not its own place."
                raise Broken(families.PATCHES_MOVED.seen("", evidence, [defined_at(subject.module)]))


def moved_by(subject, case, position):
    """[position]: where the output changes when the input does at one of them."""
    where = (torch.arange(case.sizes.length) == position).expand(case.sizes.batch, -1)
    with torch.no_grad():
        return (subject(case.redrawn("x", where)) - subject(case)).abs().amax((0, 2)) > 1e-9


@clause(
    "window.keeps-opposite-edges-apart",
    source="Liu et al., Swin Transformer §3.2",
    why="A roll brings opposite edges together, and only the shift's mask keeps them from attending to each other.",
    met_in="masks.py:merge_masks",
    kinds=BLOCKS + MODULE,
    needs=[Need.DOUBT, Need.PLANE],
    slow=True,
)
def test_no_window_wraps_round_the_plane(subject, case):
    """A corner reaches the opposite edge of its plane only if it reaches all that lies between."""
    for corner in 0, case.sizes.length - 1:
        moved = moved_by(subject, case.unmasked(), corner).view(subject.plane)
        for axis in range(moved.ndim):
            along = moved.movedim(axis, 0).flatten(1).any(1)
            assert along.all() or not (along[0] and along[-1]), f"along axis {axis}, a corner reaches both edges"


@clause(
    "window.is-mutual",
    source="Liu et al., Swin Transformer §3.2",
    why="If the roll is not undone, each position gets the result of another, and the model still trains.",
    formula="p reaches q exactly when q reaches p",
    met_in="masks.py:merge_masks",
    kinds=BLOCKS + MODULE,
    needs=[Need.DOUBT, Need.ROWS],
    slow=True,
)
def test_a_position_is_reached_by_those_that_it_reaches(subject, case):
    """In a layer of windows, two positions reach each other or neither reaches the other."""
    if subject.causal or case.x.ndim != 3 or not case.x.is_floating_point():
        raise NotRun("it is no layer of windows")
    for position in 0, case.sizes.length // 2:
        reached = moved_by(subject, case.unmasked(), position).nonzero()[:, 0].tolist()
        for other in reached[:: max(len(reached) // 4, 1)] + reached[-1:]:
            assert moved_by(subject, case.unmasked(), other)[position], f"{position} reaches {other}, and not back"
