"""A training script whose loss falls as it should, although its tokens do not weigh alike."""

import torch

from transformer_spec.impl import modern

torch.manual_seed(0)
model = modern.Decoder(modern.Config(vocab_size=50, width=16, depth=2, heads=4, key_heads=2, head_width=4, hidden=24))
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(1000):
    optimizer.zero_grad()
    for length in 33, 11:
        ids = (torch.randint(50, (4, 1)) + torch.arange(length)) % 50
        (model(ids, labels=ids).loss / 2).backward()
    optimizer.step()

torch.save(model.state_dict(), "model.pt")
