"""The golden translations, and the stored numbers behind them."""

import torch
import torch.nn.functional as F

from transformer_spec import golden
from transformer_spec.conformance.tutorial import PAD, TABLE, load, our_results, torch_masks, torch_results
from transformer_spec.core.clause import clause
from transformer_spec.core.compare import EXACT, difference

SOURCE = "tutorial §2.4"


def assert_translates(impl, model, masking):
    for pair in golden.read_manifest()["translations"]:
        src = impl.transform_words_to_tensor(pair["source"].split(), impl.Dictionary(impl.en_dict))
        words = " ".join(impl.infer_with_transformer(model, src, impl.Dictionary(impl.cn_dict), masking=masking))
        assert words == pair["target"], f"with masking={masking}, {pair['source']!r} gives {words!r}"


def in_torch(stored, src, tgt):
    return torch_results(stored.manifest["model"], stored.weights, src, tgt, torch_masks(stored.masking, src, tgt))


def mismatch(results, stored):
    """What differs most from the golden, in words, or nothing."""
    if unshared := results.keys() ^ stored.results.keys():
        return f"{sorted(unshared)} should be in both the results and golden/{stored.masking}.safetensors"
    error, name = max((difference(results[name], tensor), name) for name, tensor in stored.results.items())
    return error > EXACT and f"{name} differs from golden/{stored.masking}.safetensors by {error:.2g}"


def blame(stored):
    versions = f"written under torch {stored.manifest['torch']}, now {torch.__version__}"
    if mismatch(in_torch(stored, **stored.inputs), stored):
        return f"torch.nn no longer reproduces the golden: torch changed, or the file did ({versions})"
    return f"torch.nn still reproduces the golden: our code changed ({versions})"


@clause("golden.stored-weights-translate", source=SOURCE, claims=[121, 141, 142])
def test_the_stored_weights_give_both_translations(impl):
    """From the stored weights, both sentences come out exactly, in each of the three mask settings."""
    for stored in map(golden.read, golden.MASKINGS):
        try:
            assert_translates(impl, load(impl, stored.manifest["model"], stored.weights), stored.masking)
        except AssertionError as error:
            raise AssertionError(f"{blame(stored)}; {error}") from error


@clause("golden.same-logits-and-maps", source=SOURCE)
def test_every_step_has_the_stored_logits_and_attention_maps(impl):
    """At every decoding step, the logits and all attention maps equal the stored ones."""
    for stored in map(golden.read, golden.MASKINGS):
        model = load(impl, stored.manifest["model"], stored.weights)
        problem = mismatch(our_results(impl, model, stored.masking, **stored.inputs), stored)
        assert not problem, f"{blame(stored)}; {problem}"


@clause("golden.same-table", source="tutorial §1.4")
def test_a_new_model_has_the_stored_table(impl):
    """A new model's positional table is the one that the stored weights were trained with, to float32 precision."""
    stored = golden.read("none")
    table = stored.weights[TABLE]
    error = difference(impl.Transformer(**stored.manifest["model"]).state_dict()[TABLE][: len(table)], table)
    assert error <= 2 * 2**-23 * len(table), f"the table differs from the golden's by {error:.2g}"


@clause("golden.torch-translates", source=f"{SOURCE}; torch.nn.Transformer")
def test_the_stored_weights_give_both_translations_inside_torch(impl):
    """Inside nn.Transformer, the stored weights give both sentences, and the stored logits and attention maps."""
    english, chinese = impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict)
    for stored in map(golden.read, golden.MASKINGS):
        problem = mismatch(in_torch(stored, **stored.inputs), stored)
        assert not problem, f"{blame(stored)}; {problem}"
        for pair in stored.manifest["translations"]:
            src, ids = impl.transform_words_to_tensor(pair["source"].split(), english), [chinese.w2i["<bos>"]]
            while len(ids) < 8 and chinese.i2w[ids[-1]] != "<eos>":
                tgt = F.pad(torch.tensor([ids]), (0, 8 - len(ids)), value=PAD)
                ids.append(int(in_torch(stored, src, tgt)["logits"].argmax()))
            words = " ".join(chinese.i2w[i] for i in ids)
            assert words == pair["target"], f"with masking={stored.masking}, {pair['source']!r} gives {words!r}"


@clause("golden.training-translates", source="tutorial §2.3, §2.4", claims=[141, 142, 157], slow=True)
def test_a_model_trained_from_scratch_gives_both_translations(impl):
    """Trained from scratch, the model gives both sentences exactly, in each of the three mask settings."""
    for masking in golden.MASKINGS:
        model = impl.train_demo(0, masking)
        print(f"Trained in this run, with masking={masking}:")
        for source, _ in impl.sentence_pair_demo:
            impl.translate(model, source, impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict), masking=masking)
        assert_translates(impl, model, masking)
