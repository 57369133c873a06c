"""A model that translates both golden sentences and cannot see word order. Run it to watch it learn them."""

import sys

import torch

from transformer_spec import impl


class Positions(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("pe", table)  # [max_len, 1, width]

    def forward(self, x):  # [batch, length, width]
        return x + self.pe[: x.size(0)]


class Model(impl.Transformer):
    def __init__(self):
        super().__init__(len(impl.en_dict), len(impl.cn_dict), 8, word_emb_dim=16, nhead=2, dim_feedforward=32)
        self.position_encoding = Positions(self.position_encoding.pe)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    torch.manual_seed(0)
    model, english, chinese = Model(), impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict)
    src, prefix, next_word = impl.Dataset(english, chinese, impl.sentence_pair_demo, 8, 8).get_batch(12)[:3]
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(200):
        rows = torch.randperm(12)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(src[rows], prefix[rows]), next_word[rows]).backward()
        optimizer.step()
    for sentence in ("i am iron man", "i love you three thousand times", "man iron am i"):
        ids = impl.transform_words_to_tensor(["<bos>", *sentence.split(), "<eos>"], english, 8)
        print(sentence, "->", *impl.infer_with_transformer(model, ids, chinese)[1:-1])
