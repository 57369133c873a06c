"""The user's module, torch's flags and the random state come back as they were."""

import contextlib
import itertools
import random

import pytest
import torch
from strangers import Block, Lazy, Translator
from torch import nn

from transformer_spec import check


class Stateful(Block):
    """Counts its calls, and raises at one of them."""

    def __init__(self, error=None):
        super().__init__()
        self.error, self.calls, self.seen = error, [], {"last": None}
        self.count = itertools.count()  # out of reach of a reset
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, mask=None):
        self.steps += 1
        self.seen["last"] = self.added_later = x
        if self.error and next(self.count) > 12:
            raise self.error
        self.calls.append(random.random())
        return super().forward(x, mask)


def state(module):
    tensors = [*module.parameters(), *module.buffers()]
    return (
        [(id(x), x.data_ptr(), x.dtype, x.requires_grad, id(x.grad), x.detach().tolist()) for x in tensors],
        [(each.training, {name: id(value) for name, value in vars(each).items()}) for each in module.modules()],
        (list(module.calls), dict(module.seen)),
        (torch.get_rng_state().tolist(), random.getstate(), torch.get_default_dtype(), torch.is_grad_enabled()),
        (torch.backends.mha.get_fastpath_enabled(), torch.backends.cuda.flash_sdp_enabled()),
    )


@pytest.mark.parametrize("error", [None, ValueError("mine"), SystemExit(3), KeyboardInterrupt()], ids=repr)
def test_everything_comes_back(error):
    module = Stateful(error).bfloat16()
    module.own.eval()
    module.up.weight.requires_grad_(False)
    module.down.weight.grad = torch.ones_like(module.down.weight)
    before = state(module)
    with pytest.raises(KeyboardInterrupt) if isinstance(error, KeyboardInterrupt) else contextlib.nullcontext():
        assert check(module).verdict == ("unchecked" if error else "conforms")
    assert state(module) == before


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_makes_no_difference(context):
    with context():
        assert check(Block()).verdict == "conforms"


def test_a_lazy_module_stays_lazy():
    check(module := Lazy())
    assert all(map(nn.parameter.is_lazy, module.parameters()))


def test_a_table_in_half_precision_is_no_fault():
    assert check(Translator().bfloat16()).verdict == "conforms"


def test_results_do_not_depend_on_the_weights_or_the_random_state():
    assert check(Block("odd scale")).to_dict() == check(Block("odd scale")).to_dict()


def test_an_error_is_shown_at_the_users_line():
    class Broken(Block):
        def forward(self, x):
            return super().forward(x, None).transposed()

    (finding,) = check(Broken()).findings
    assert "AttributeError" in finding.summary
    assert (finding.places[0].file, finding.places[0].line) == (__file__, Broken.forward.__code__.co_firstlineno + 1)
