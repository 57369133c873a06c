"""The tutorial's training and inference, cut into steps in the same way as the model in `base`."""

import sys
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from transformer_spec import impl


class Demo:
    """A stand-in takes the functions named in `provides` from here, so that they use the stand-in's own parts."""

    provides = ("demo_model", "masks_for", "train_demo", "infer_with_transformer", "translate")

    def __init__(self, package):
        self.package = package

    def demo_model(self):
        model = impl.demo_model()
        model.__class__ = self.package.Transformer
        model.adopt()
        return model

    def masks_for(self, masking, src, tgt):
        masks = impl.masks_for(masking, src, tgt)
        own = {
            "src_key_padding_mask": self.package.get_padding_mask(src),
            "tgt_key_padding_mask": self.package.get_padding_mask(tgt),
            "tgt_mask": self.package.get_upper_triangular(tgt.size(1)),
        }
        return {name: own.get(name, mask) for name, mask in masks.items()}

    def train_demo(self, seed=0, masking="none", *, model=None, steps=100):
        package = self.package
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = (self.demo_model() if model is None else model).train()
            dictionaries = package.Dictionary(package.en_dict), package.Dictionary(package.cn_dict)
            dataset = package.Dataset(*dictionaries, package.sentence_pair_demo, 8, model.tgt_sequence_size)
            src, tgt_in, tgt_out = dataset.get_batch(len(dataset))[:3]
            optimiser = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
            for _ in range(steps):
                optimiser.zero_grad()
                self.loss(model(src, tgt_in, **self.masks_for(masking, src, tgt_in)), tgt_out).backward()
                optimiser.step()
        return model.eval()

    def loss(self, logits, labels):
        return F.cross_entropy(logits, labels)

    def infer_with_transformer(self, model, src, tgt_dict, max_length=8, *, masking="none"):
        if src.shape[:-1] != (1,) or not 1 <= max_length <= model.tgt_sequence_size + 1:
            return impl.infer_with_transformer(model, src, tgt_dict, max_length)  # which refuses them
        words = ["<bos>"]
        with self.evaluating(model), torch.no_grad():
            while self.goes_on(words, max_length):
                tgt = self.prefix(words, tgt_dict, model)
                logits = model(src, tgt, **self.inference_masks(masking, src, tgt))[0]
                words.append(tgt_dict.i2w[self.choose(logits, tgt_dict)])
        return words

    @contextmanager
    def evaluating(self, model):
        modes = {module: module.training for module in model.modules()}
        try:
            yield model.eval()
        finally:
            for module, training in modes.items():
                module.training = training

    def goes_on(self, words, max_length):
        return len(words) < max_length and words[-1] != "<eos>"

    def prefix(self, words, tgt_dict, model):
        return self.package.transform_words_to_tensor(words, tgt_dict, model.tgt_sequence_size)

    def inference_masks(self, masking, src, tgt):
        return self.masks_for(masking, src, tgt)

    def choose(self, logits, tgt_dict):
        never = torch.tensor([tgt_dict.w2i["<bos>"], tgt_dict.w2i["<pad>"]])
        return int(logits.index_fill(0, never, -torch.inf).argmax())

    def translate(self, model, words, src_dict, tgt_dict, *, masking="none"):
        src = self.package.transform_words_to_tensor(words, src_dict)
        translation = self.infer_with_transformer(model, src, tgt_dict, model.tgt_sequence_size, masking=masking)
        self.show(list(words), translation)

    def show(self, words, translation):
        text, encoding = f"Input sentence: {words}\nAfter translate: {translation}", sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))
