"""Two cheaper ways to test a Transformer, for comparison. For both, a crash counts as a catch."""

import functools

import torch

from catalogue.running import in_translator
from transformer_spec import impl
from transformer_spec.core.clause import BLOCKS
from transformer_spec.core.oracle import twin

PAIRS = [[list(words) for words in pair] for pair in impl.sentence_pair_demo]


def alarm(passes):
    """Turn a test that returns whether it passes into one that returns whether it raises an alarm."""

    @functools.wraps(passes)
    def alarmed(*args, **options):
        try:
            with torch.random.fork_rng([]):
                torch.manual_seed(0)
                return not passes(*args, **options)
        except Exception:
            return True

    return alarmed


@alarm
def two_translations(entry):
    """Train from scratch in each of the three mask settings, and compare both translations word for word."""
    package = entry.package
    english, chinese = package.Dictionary(package.en_dict), package.Dictionary(package.cn_dict)
    if in_translator(entry):
        return translator_learns(package, english, chinese)

    def learns(masking):
        model = package.train_demo(0, masking)
        sources = [package.transform_words_to_tensor(source, english) for source, _ in PAIRS]
        translations = [package.infer_with_transformer(model, src, chinese, masking=masking) for src in sources]
        return translations == [target for _, target in PAIRS]

    return all(map(learns, package.MASKINGS))


def translator_learns(package, english, chinese):
    """The same two sentences for the batched translator, with its own loss and decoding."""
    src, tgt = (
        torch.cat([package.transform_words_to_tensor(pair[side], dictionary) for pair in PAIRS])
        for side, dictionary in enumerate([english, chinese])
    )
    model = package.Translator(len(english), len(chinese), 16, 2, 2, 32)
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(150):
        optimiser.zero_grad()
        package.translation_loss(model, src, tgt).backward()
        optimiser.step()
    return torch.equal(package.greedy_decode(model.eval(), src, 12), tgt)


def has_twin(entry):
    return entry.kind in BLOCKS


@alarm
def allclose(entry, masked):
    """Copy the module's default weights into its torch.nn twin, and compare one float32 output in eval mode.

    With `masked`, compare a second one under every boolean mask that the module takes. torch's default `atol` rejects
    correct code, so it is 1e-5.
    """
    subject = entry.subject()
    subject.module.float().load_state_dict(entry.module().state_dict())
    case, reference = subject.case().to(torch.float32), twin(subject)
    for each in [case.unmasked(), case][: 1 + masked]:
        expected = reference(each)
        if not torch.allclose(subject(each), expected, atol=1e-5):
            return False
    return True
