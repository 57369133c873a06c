"""Rewrite the golden of today's decoder and print what changed. Run by `nox -s golden`."""

import json

import torch
from safetensors.torch import load_file, save

from transformer_spec import golden
from transformer_spec.conformance.test_modern import differing, results, torch_results
from transformer_spec.golden.modern import VERSION
from transformer_spec.impl import modern
from transformer_spec.spec.modern.subjects import SIZES, small_decoder, tokens

from .goldens import report

CONFIG = SIZES | {"window": 5}
MANIFEST = {
    "version": VERSION,
    "torch": torch.__version__,
    "config": CONFIG,
    "tensors": {
        "weights/NAME": "float32, seeded and not trained, by the model's state_dict names",
        "inputs/ids": "token ids [batch, length], which are also the labels",
        "results/logits": "float64 [batch, length, word]",
        "results/loss": "float64",
        "results/generated": "the ids and six greedy tokens after them",
    },
}


def main():
    weights, ids = small_decoder(modern, **CONFIG).float().state_dict(), tokens()
    ours = results(modern, CONFIG, weights, ids)
    if wrong := differing(ours, torch_results(CONFIG, weights, ids)):
        raise SystemExit(f"Nothing written: today's decoder disagrees with torch on {wrong}.")
    groups = {"weights": weights, "inputs": {"ids": ids}, "results": ours}
    tensors = {f"{group}/{name}": tensor for group in groups for name, tensor in groups[group].items()}
    path = golden.FOLDER / "modern.safetensors"
    report(path, load_file, tensors)
    path.write_bytes(save(tensors))
    path = golden.FOLDER / "modern.json"
    report(path, lambda path: json.loads(path.read_bytes()), MANIFEST)
    path.write_text(json.dumps(MANIFEST, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
