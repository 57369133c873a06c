"""Chosen weights and inputs that lay one part of the arithmetic bare."""

from contextlib import contextmanager

import torch

from transformer_spec.core.case import Sizes
from transformer_spec.core.clause import NotRun
from transformer_spec.core.compare import difference


@contextmanager
def must_run(what):
    """For clauses which state that a call is possible at all. There, torch's refusal is the failure itself."""
    try:
        yield
    except RuntimeError as error:
        raise AssertionError(f"{what} fails: {error}") from error


def require_formula(subject, case):
    """For clauses that use the formula to see something else. If it is off anyway, the fault is not theirs to name."""
    if difference(subject(case), subject.formula(case)) > subject.tolerance:
        raise NotRun("it needs a module that follows its formula on ordinary inputs")


def the_attention(subject):
    (form,) = subject.design.attentions
    return form


def qkv(subject, case):
    """The inputs of a bare attention. In self-attention all three are `x`."""
    return [case.inputs[next(iter(mix))] for mix in subject.design.stages[0].inputs]


def identity_weights(subject, *projections):
    """Identity matrices and zero biases for some projections of a bare attention, or for all."""
    return {
        role: torch.eye(len(weight)).to(weight) if weight.ndim == 2 else torch.zeros_like(weight)
        for role, weight in subject.weights().items()
        if not projections or role.split(".")[1] in projections
    }


def equal_scores(subject, padding=None, pairs=None):
    """The weights [query, key] that each row and head gives to the tutorial's 6 x 8 scores, all equal, under masks.

    They are read off the output, one key at a time: that key's value is 1 and all others are 0.
    """
    case = subject.case(sizes=Sizes(8, 6, 8))
    value = torch.eye(8).to(case.x)[..., None].expand_as(case.inputs["value"])
    case = case.with_inputs(x=torch.ones_like(case.x), memory=torch.ones_like(value), value=value).with_masks(
        None if padding is None else {"memory": padding.expand(8, -1).to(subject.device)},
        None if pairs is None else {"cross": pairs.to(subject.device)},
    )
    with subject.loaded(identity_weights(subject)):
        return subject(case).permute(2, 1, 0).cpu()  # [feature, query, key]


def silent(subject):
    """Weights under which every sublayer returns zero."""
    return {role: torch.zeros_like(weight) for role, weight in subject.weights().items() if ".out." in role}


def quiet(subject, case):
    """Weights and inputs under which every norm gets a small input, so that its eps matters."""
    weights = {role: weight * 0.01 for role, weight in subject.weights().items() if weight.ndim == 1}
    return weights, case.map_inputs(lambda x: x * 0.01)


def many_draws(subject, seed):
    """One short example in 4,000 rows, so that one call in training mode samples its output 4,000 times."""
    return subject.case(seed, Sizes(1, 2, 3)).unmasked().rows([0] * 4000)


def added(subject, case):
    """What a positional encoding adds: its output for an input of zeros."""
    return subject(case.with_inputs(x=torch.zeros_like(case.x))).cpu()
