"""Sound modules in every calling convention, and faults with the cause that each must be given."""

from dataclasses import dataclass
from functools import partial

import torch

from transformer_spec.calling.channel import ATTEND, Channel
from transformer_spec.calling.convention import Convention
from transformer_spec.calling.hints import Hints
from transformer_spec.calling.search import signature_of
from transformer_spec.judging.usage import examine_usage
from transformer_spec.laws.usage.prepare import prepared
from transformer_spec.tracing.borrow import borrow
from usage import caches, loops, losses
from usage.decoder import WIDTH, WORDS, Attention, Layer, Plain, Tuples


def convention_of(module, hints, words=WORDS):
    """What the search for a call would find, without its cost."""
    function = partial(hints.call, module) if hints.call else module
    parameters = signature_of(function)
    first, *others = parameters
    if first == "x":
        masks = {name: Channel("self", "q k", ATTEND, pairs=True) for name in others if name == "attn_mask"}
        return Convention(function, parameters, {first: "x"} | masks, {"x": WIDTH})
    if first == "src":
        streams, widths = {"src": "memory", "tgt": "x"}, {"x": words, "memory": words}
        return Convention(function, parameters, streams, widths, ("x", "memory"), pad_ids={"memory": 0})
    masks = {name: Channel("self", "b k", ATTEND, padding=True) for name in others if name == "attention_mask"}
    return Convention(function, parameters, {first: "x"} | masks, {"x": words}, ("x",))


def examined(module, convention_of=convention_of, **hints):
    with borrow(module) as borrowed:
        hints = prepared(borrowed, Hints(**hints))
        borrowed.randomise(1)
        return examine_usage(borrowed, convention_of(module, hints), hints)


@dataclass(frozen=True)
class Entry:
    build: object
    expected: str  # a fault's cause, or a part of what is said of a sound module
    generate: object = None

    def examined(self):
        torch.manual_seed(0)
        return examined(self.build(), generate=self.generate)


SOUND = {
    "a mask on the loss": Entry(partial(losses.Masked, True), "loss: "),
    "tuples": Entry(Tuples, "cache: past_key_values, use_cache"),
    "fused, with a window": Entry(partial(Tuples, fused=True, window=6), "cache tried up to 40 positions"),
    "learned positions": Entry(partial(Tuples, scheme="learned"), "cache tried up to 40 positions"),
    "alibi": Entry(partial(Tuples, scheme="alibi"), "cache: past_key_values"),
    "an attention": Entry(Attention, "cache: past"),
    "a mask from the caller": Entry(caches.CausalUnlessMasked, "cache: past"),
    "a layer": Entry(Layer, "cache: layer_past"),
    "own object": Entry(caches.OwnObject, "cache: cache"),
    "an object with sizes": Entry(caches.SizedObject, "cache: cache"),
    "a wrapper that returns the loss": Entry(losses.Wrapper, "the labels are shifted inside"),
    "a dictionary": Entry(caches.InDict, "cache: kv_cache"),
    "the caller counts": Entry(caches.CallerCounts, "cache: cache, position_ids"),
    "the whole sequence": Entry(caches.WholeSequence, "the whole sequence each time"),
    "a flag": Entry(caches.Flag, "cache: use_cache, reset_kv_cache()"),
    "always on": Entry(caches.AlwaysOn, "cache: reset_kv_cache()"),
    "start_pos": Entry(caches.StartPos, "cache: start_pos"),
    "one token at a time": Entry(caches.OneAtATime, "it has no full pass"),
    "input_pos": Entry(caches.InputPos, "cache: input_pos, setup_caches()"),
    "the last position only": Entry(caches.LastOnly, "cache: past"),
    "cross-attention": Entry(caches.Translator, "cache: cache"),
    "every option": Entry(loops.Sampler, "prompts are padded on the left"),
    "cropping": Entry(loops.Cropping, "generation tried past a context of 48"),
    "a total length": Entry(loops.Flagged, "`max_length` counts the prompt and the new tokens"),
    "an iterator": Entry(loops.Yields, "takes a list of ids, and returns without the prompt"),
    "ragged lists": Entry(loops.Ragged, "takes lists of ids"),
    "a flat prompt": Entry(Plain, "takes one row with no batch axis", loops.one_dimensional),
    "a context size": Entry(Plain, "generation tried past a context of 4", loops.with_context),
    "a translator": Entry(loops.Translating, "prompts are padded on the right"),
    "beams": Entry(loops.Beams, "beam_search() takes a batch"),
    "a loss in an attribute": Entry(partial(losses.LastUnlessAsked, losses.aligned), "the caller must shift"),
    "a loss alone": Entry(losses.LossOnly, "the labels are shifted inside"),
    "a loss from ids alone": Entry(losses.IdsAlone, "the labels are shifted inside"),
    "a decoder's input from labels": Entry(losses.ShiftsItsInput, "loss: "),
    **{f"loss: {phrase}": Entry(partial(losses.Labelled, each), phrase) for phrase, each in losses.SOUND.items()},
}

SEEDED = [
    (Tuples, "positions restart", "cache.positions-restart"),
    (partial(Tuples, scheme="learned"), "positions restart", "cache.positions-restart"),
    (Attention, "positions restart", "cache.positions-restart"),
    (Tuples, "one early", "cache.position-offset"),
    (Tuples, "key at 0", "cache.key-positions"),
    (Tuples, "rotated twice", "cache.keys-rotated-again"),
    (Tuples, "first layer's cache", "cache.other-layer"),
    (Tuples, "swapped", "cache.keys-and-values-swapped"),
    (Tuples, "values scaled", "cache.entries-altered"),
    (partial(Tuples, scheme="none"), "appends twice", "cache.entries-repeated"),
    (partial(Tuples, scheme="none"), "keeps the new only", "cache.entries-dropped"),
    (Tuples, "never read", "cache.entries-dropped"),
    (caches.CausalUnlessMasked, "top left", "cache.causal-mask-top-left"),
    (loops.Sampler, "first token untested", "generation.end-token-ignored"),
    (Tuples, "new first", "cache.out-of-order"),
    (Tuples, "keys reversed", "cache.out-of-order"),
    (Tuples, "top left", "cache.causal-mask-top-left"),
    (partial(Tuples, fused=True), "top left", "cache.causal-mask-top-left"),
    (Tuples, "no mask with a cache", "cache.chunk-sees-future"),
    (Tuples, "past masked", "cache.mask-forgets-the-past"),
    (Tuples, "squeezed", "cache.step-fails"),
    (caches.OneAtATime, "key at 0", "cache.key-positions"),
    (caches.OneAtATime, "written one late", "cache.empty-slots"),
    (caches.OneAtATime, "one entry for all layers", "cache.other-layer"),
    (partial(Tuples, window=12), "window dropped", "cache.window"),
    (partial(caches.Unannotated, window=12), "window dropped", "cache.window"),
    (Tuples, "padding forgotten", "cache.padding-forgotten"),
    (partial(Tuples, scheme="alibi"), "bias from 0", "cache.score-bias"),
    (partial(caches.Flag, scheme="learned"), "counter not reset", "cache.stale-state"),
    (caches.StartPos, "written one late", "cache.empty-slots"),
    (caches.Translator, "source kept", "cache.stale-state"),
    (caches.Translator, "source padding forgotten", "cache.padding-forgotten"),
    (Tuples, "last norm skipped", "cache.differs"),
    (loops.Sampler, "next id", "generation.not-greedy"),
    (loops.Sampler, "loop restarts", "cache.positions-restart"),
    (loops.Flagged, "feeds everything", "cache.entries-repeated"),
    (loops.Sampler, "no past", "generation.forgets-the-context"),
    (loops.Cropping, "first position", "generation.first-position"),
    (loops.Cropping, "drops the last", "generation.earlier-position"),
    (loops.Sampler, "one too many", "generation.length-limit"),
    (loops.Flagged, "one too many", "generation.length-limit"),
    (loops.Sampler, "no limit", "generation.does-not-stop"),
    (loops.Sampler, "end ignored", "generation.end-token-ignored"),
    (loops.Sampler, "rows run on", "generation.rows-run-on"),
    (loops.Sampler, "rows resume", "generation.rows-run-on"),
    (loops.Sampler, "any row ends all", "generation.rows-stop-early"),
    (loops.Sampler, "end in prompt", "generation.end-token-in-prompt"),
    (loops.Sampler, "mask not passed", "generation.padding-seen"),
    (loops.Translating, "source padding seen", "generation.padding-seen"),
    (partial(loops.Sampler, scheme="learned"), "padding counts", "generation.padding-counts"),
    (loops.Flagged, "never emptied", "generation.stale-state"),
    (loops.Cropping, "keeps oldest", "generation.crop-keeps-oldest"),
    (loops.Cropping, "crops the result", "generation.crop-cuts-result"),
    (loops.Beams, "adds probabilities", "generation.beam-search"),
    (loops.Beams, "cache not reordered", "generation.beam-search"),
    (loops.Sampler, "softmax twice", "sampling.not-softmax"),
    (loops.Sampler, "always samples", "sampling.when-greedy"),
    (loops.Sampler, "temperature multiplies", "sampling.temperature"),
    (loops.Sampler, "top-k one short", "sampling.top-k"),
    (loops.Sampler, "top-k fills 0", "sampling.top-k"),
    (loops.Sampler, "one threshold", "sampling.top-k"),
    (loops.Sampler, "top-p one short", "sampling.top-p"),
    (loops.Sampler, "top-p no effect", "sampling.top-p"),
    (loops.Sampler, "index not mapped", "sampling.index-not-mapped"),
    (loops.Sampler, "penalty divides", "sampling.repetition-penalty"),
]
FAULTS = {
    **{f"{number}: {fault}": Entry(partial(build, fault), id) for number, (build, fault, id) in enumerate(SEEDED)},
    **{name: Entry(partial(losses.Labelled, formula), id) for name, (formula, id) in losses.FAULTS.items()},
    "wrong without its cache": Entry(partial(Tuples, "no past"), "generation.forgets-the-context", loops.either_way),
    "min-p is absolute": Entry(Tuples, "sampling.min-p", loops.absolute_min_p),
    "the penalty is lost": Entry(Tuples, "sampling.repetition-penalty", loops.idle_penalty),
    "the loss's mask is not read": Entry(partial(losses.Masked, False), "loss.mask-ignored"),
    "a wrapper that does not shift": Entry(partial(losses.Wrapper, losses.aligned), "loss.shift"),
    "ids against themselves": Entry(partial(losses.IdsAlone, losses.aligned), "loss.shift"),
    "input and labels both shifted": Entry(partial(losses.ShiftsItsInput, losses.shifted), "loss.shift"),
}


def passed(usage):
    return {id for id, (status, _) in usage.outcomes.items() if status == "passed"}
