"""Small models, scripted models and sentences for the clauses that take `impl`."""

from contextlib import contextmanager

import torch
from torch import nn

BOS, EOS, PAD = 0, 1, 2


def assert_refuses(message, call, *args, error=ValueError, **kwargs):
    try:
        call(*args, **kwargs)
    except Exception as raised:
        assert (type(raised), str(raised)) == (error, message)
    else:
        raise AssertionError(f"accepted, instead of raising: {message}")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


@contextmanager
def seeded(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def randomised(model, seed=0):
    """In float64 and eval mode, with no two layers or norms alike."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.double().parameters():
            parameter.normal_(std=0.5, generator=generator)
    return model.eval()


def small_transformer(impl, **options):
    """11 source words, 13 target words, targets of 5 tokens, width 6."""
    return randomised(impl.Transformer(11, 13, 5, 6, 2, 2, 3, 7, **options))


def small_translator(impl, seed=0, **options):
    """11 source words, 13 target words, width 8."""
    return randomised(impl.Translator(11, 13, 8, 2, 2, 12, **options), seed)


def sentences(lengths, seed=0):
    """One row of so many random words for each length, between markers and padded on the right."""
    generator = torch.Generator().manual_seed(seed)
    rows = [[BOS, *torch.randint(3, 11, (length,), generator=generator).tolist(), EOS] for length in lengths]
    return torch.tensor([row + [PAD] * (max(lengths) + 2 - len(row)) for row in rows])


def unpadded(row):
    return row[row != PAD][None]


class Scripted(nn.Module):
    """A next-word model that ranks words as `script` says, best first, and records how it was called."""

    def __init__(self, *script, tgt_sequence_size=8):
        super().__init__()
        self.script, self.tgt_sequence_size, self.calls, self.modes = script, tgt_sequence_size, [], []
        self.part = nn.Linear(1, 1)

    def forward(self, src, tgt, **masks):
        ranked = torch.tensor(self.script[len(self.calls)]).reshape(1, -1)
        self.calls.append((src, tgt, masks))
        self.modes.append((self.training, self.part.training, torch.is_grad_enabled()))
        return torch.full((1, 18), -99.0).scatter(1, ranked, -1.0 - torch.arange(ranked.size(1))[None])


class ScriptedTranslator(nn.Module):
    """A translator whose row `r` says `scripts[r]`, word by word, whatever it is given."""

    def __init__(self, *scripts):
        super().__init__()
        self.scripts, self.prefixes, self.modes = torch.tensor(scripts), [], []

    def encode(self, src):
        return src

    def decode(self, src, tgt, memory, cache=None):
        self.prefixes.append(tgt.tolist())
        self.modes.append((self.training, torch.is_grad_enabled()))
        return nn.functional.one_hot(self.scripts[:, : tgt.size(1)], 13).double()
