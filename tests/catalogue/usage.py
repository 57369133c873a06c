"""Faults in training the tutorial's model and in translating with it."""

import contextlib

import torch
import torch.nn.functional as F

from catalogue.demo import Demo
from catalogue.entry import fault
from transformer_spec import impl


@fault("training.survives-extreme-logits", "contract")
class LossIsLogOfSoftmax(Demo):
    """The loss takes the log of a softmax, which is infinite once a probability underflows (E13)."""

    def loss(self, logits, labels):
        return F.nll_loss(logits.softmax(-1).log(), labels)


@fault("training.is-adam-on-the-next-word-loss")
class DemoLossOnProbabilities(Demo):
    """The cross-entropy is given probabilities, and takes their softmax again."""

    def loss(self, logits, labels):
        return super().loss(logits.softmax(-1), labels)


@fault("training.follows-its-seed", "contract")
class SeedIgnored(Demo):
    """Training always starts from seed 0."""

    def train_demo(self, seed=0, *args, **options):
        return super().train_demo(0, *args, **options)


@fault("greedy.runs-in-eval-mode")
class InferenceWithoutEval(Demo):
    """Inference never calls `eval()`, so a model in training mode translates with dropout on (E4)."""

    def evaluating(self, model):
        return contextlib.nullcontext()


@fault("greedy.runs-in-eval-mode", "contract")
class InferenceLeavesEvalOn(Demo):
    """Inference leaves the model in eval mode, so later training has no dropout."""

    def evaluating(self, model):
        return contextlib.nullcontext(model.eval())


@fault("greedy.keeps-the-masks-of-training")
class InferenceDropsTheTriangle(Demo):
    """The triangular mask of training never reaches the model in inference (E6)."""

    def inference_masks(self, masking, src, tgt):
        return {name: mask for name, mask in self.masks_for(masking, src, tgt).items() if name != "tgt_mask"}


@fault("greedy.keeps-the-masks-of-training")
class InferenceDropsSourcePadding(Demo):
    """The source's padding is masked in training, but not while decoding."""

    def inference_masks(self, masking, src, tgt):
        return {name: mask for name, mask in self.masks_for(masking, src, tgt).items() if not name.startswith("src")}


@fault("greedy.feeds-back-the-best-word")
class OnlyTheLastWordFedBack(Demo):
    """Each step feeds back the newest word, not the whole prefix."""

    def prefix(self, words, tgt_dict, model):
        return super().prefix(words[-1:], tgt_dict, model)


@fault("greedy.feeds-back-the-best-word")
class PrefixLengthHardWired(Demo):
    """The prefix is padded to 8, whatever length the model reads (E11)."""

    def prefix(self, words, tgt_dict, model):
        return impl.transform_words_to_tensor(words, tgt_dict, 8)


@fault("greedy.never-says-bos-or-pad", "contract")
class PadMayBeChosen(Demo):
    """Decoding may choose <bos>, or <pad> and end there (E19)."""

    def goes_on(self, words, max_length):
        return super().goes_on(words, max_length) and words[-1] != "<pad>"

    def choose(self, logits, tgt_dict):
        return int(torch.argmax(logits))


@fault("greedy.stops-at-eos")
class EosNoticedOneStepLate(Demo):
    """Decoding goes on for one word after <eos>."""

    def goes_on(self, words, max_length):
        return len(words) < max_length and "<eos>" not in words[:-1]


@fault("greedy.stops-at-max-length", "contract")
class MaxLengthOneShort(Demo):
    """Decoding stops one token before `max_length`."""

    def goes_on(self, words, max_length):
        return super().goes_on(words, max_length - 1)


@fault("errors.inference-checks-its-arguments", "contract")
class BatchCutToItsFirstRow(Demo):
    """Given a batch, inference silently translates the first row only (E17)."""

    def infer_with_transformer(self, model, src, tgt_dict, max_length=8, *, masking="none"):
        return super().infer_with_transformer(model, src[:1], tgt_dict, max_length, masking=masking)


@fault("greedy.prints-both-sentences")
class SentencesPrintedSwapped(Demo):
    """The translation is printed as the input, and the input as the translation."""

    def show(self, words, translation):
        super().show(translation, words)


@fault("greedy.prints-on-any-console")
class ChineseDroppedFromThePrint(Demo):
    """What the console cannot encode is left out."""

    def show(self, words, translation):
        super().show(words, [word for word in translation if word.isascii()])


@fault("greedy.stops-at-a-long-max-length")
class LimitComparedWithIs(Demo):
    """The length is compared with `is`, which works up to 256."""

    def goes_on(self, words, max_length):
        return len(words) is not max_length and words[-1] != "<eos>"


@fault("training.is-the-recipe-of-the-goldens", "contract")
class TrainingOneStepShort(Demo):
    """The training loop counts from 1 and loses a step."""

    def train_demo(self, *args, steps=100, **options):
        return super().train_demo(*args, steps=steps - 1, **options)
