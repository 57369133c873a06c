"""Train on the tutorial's two sentences (§2.3), by minimising -log P(next word | source, prefix)."""

import torch
import torch.nn.functional as F

from .dataset import Dataset
from .dictionary import Dictionary
from .masks import Masking, masks_for
from .sentences import cn_dict, en_dict, sentence_pair_demo
from .transformer import Transformer


def demo_model() -> Transformer:
    """An untrained model that is big enough for two sentences."""
    return Transformer(len(en_dict), len(cn_dict), 8, word_emb_dim=16, nhead=2, dim_feedforward=32)


def train_demo(
    seed: int = 0, masking: Masking = "none", *, model: Transformer | None = None, steps: int = 100
) -> Transformer:
    """Train `model`, or a new `demo_model()`, and return it in eval mode. Infer with the same `masking`."""
    with torch.random.fork_rng():  # the caller's random numbers go on as if nothing had happened
        torch.manual_seed(seed)
        model = demo_model() if model is None else model
        dataset = Dataset(Dictionary(en_dict), Dictionary(cn_dict), sentence_pair_demo, 8, model.tgt_sequence_size)
        device = next(model.parameters()).device
        # All 12 examples fit in one batch.
        src, tgt_in, tgt_out = (ids.to(device) for ids in dataset.get_batch(len(dataset))[:3])
        masks = masks_for(masking, src, tgt_in)
        optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
        model.train()
        for _ in range(steps):
            optimizer.zero_grad()
            # On logits, cross_entropy stays finite where log(softmax(logits)) would underflow.
            F.cross_entropy(model(src, tgt_in, **masks), tgt_out).backward()
            optimizer.step()
    return model.eval()
