"""Train the tutorial's model anew, rewrite golden/ and print what changed. Run by `nox -s golden`."""

import json

import torch
from safetensors.torch import load_file, save

from transformer_spec import golden, impl
from transformer_spec.conformance.test_golden import in_torch, mismatch
from transformer_spec.conformance.tutorial import TABLE, load, our_results
from transformer_spec.core.compare import difference

SEED = 0
MODEL = {
    "src_vocab_size": 15,
    "tgt_vocab_size": 18,
    "tgt_sequence_size": 8,
    "word_emb_dim": 16,
    "nhead": 2,
    "num_encoder_layers": 2,
    "num_decoder_layers": 2,
    "dim_feedforward": 32,
}
MANIFEST = {
    "version": golden.VERSION,
    "torch": torch.__version__,
    "seed": SEED,
    "model": MODEL,
    "translations": [{"source": " ".join(src), "target": " ".join(tgt)} for src, tgt in impl.sentence_pair_demo],
    "files": [f"{masking}.safetensors" for masking in golden.MASKINGS],
    "tensors": {
        "weights/NAME": "float32, by the model's state_dict names; the positional table keeps the 8 rows in use",
        "inputs/src, inputs/tgt": "token ids [step, 8]: one row for each decoding step of each translation, in order",
        "results/logits": "float64 [step, target word]",
        "results/ATTENTION": "float64 [step, head, query, key], by the attention's module name",
    },
}


def train(masking):
    """A golden that gives both translations and that torch.nn reproduces. Nothing else is ever written."""
    torch.manual_seed(SEED)
    weights = impl.train_demo(SEED, masking, model=impl.Transformer(**MODEL)).state_dict()
    weights[TABLE] = weights[TABLE][: MODEL["tgt_sequence_size"]]
    steps = impl.Dataset(impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict), impl.sentence_pair_demo)
    src, tgt, next_words, _, _ = steps.get_batch(len(steps))
    results = our_results(impl, load(impl, MODEL, weights), masking, src, tgt)
    new = golden.Golden(masking, MANIFEST, weights, {"src": src, "tgt": tgt}, results)
    if not results["logits"].argmax(-1).equal(next_words):
        raise SystemExit(f"Nothing written: with masking={masking} the trained model mistranslates.")
    if mismatch(in_torch(new, src, tgt), new):
        raise SystemExit(f"Nothing written: with masking={masking} the model disagrees with torch.nn.")
    return new


def changes(old, new):
    """One line for each entry that differs."""
    for name in sorted(old.keys() | new.keys()):
        if name not in old or name not in new:
            yield f"{name}: {'added' if name in new else 'removed'}"
        elif isinstance(new[name], torch.Tensor):
            if error := difference(new[name], old[name]):
                yield f"{name}: moved by {error:.2g} of its largest entry"
        elif old[name] != new[name]:
            yield f"{name}: {old[name]} -> {new[name]}"


def report(path, read, new):
    lines = list(changes(read(path), new)) if path.exists() else ["new file"]
    print(f"golden/{path.name}: {'changed' if lines else 'unchanged'}", *lines, sep="\n  ")


def main():
    for new in [train(masking) for masking in golden.MASKINGS]:
        groups = {"weights": new.weights, "inputs": new.inputs, "results": new.results}
        tensors = {f"{group}/{name}": t.detach().contiguous() for group in groups for name, t in groups[group].items()}
        path = golden.FOLDER / f"{new.masking}.safetensors"
        report(path, load_file, tensors)
        path.write_bytes(save(tensors))
    path = golden.FOLDER / "manifest.json"
    report(path, lambda path: json.loads(path.read_bytes()), MANIFEST)
    path.write_text(json.dumps(MANIFEST, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
