"""How a bare path's modules are built, and which of them are checked."""

import pytest
from commands.support import ATTENTION, HEAD, UNSCALED, invoke, module, reports

SIZES = "self.a = Attention(config.d_model, config.n_heads); config.vocab_size"
TAKES_CONFIG = ATTENTION + module("Net", "config", SIZES)
TAKES_DICT = ATTENTION + module("Net", "cfg", "self.a = Attention(cfg['emb_dim'], cfg['n_heads']); cfg.get('x')")
SMALL = "d_model=96, n_heads=4, vocab_size=53"
FIELDS = "  d_model: int = 1024\n  n_heads: int = 16\n  vocab_size: int = 50000\n"


@pytest.fixture
def built_as(write, checked):
    def built_as(source, *flags):
        first = reports(write("net.py", HEAD + source), *flags)[0]
        assert first["error"] is None
        return first["built_as"]

    return built_as


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ("d_model=512, h=8, d_ff=2048, N=6, dropout=0.1", "d_model=96, h=4, d_ff=160, N=2"),
        ("d_model=48, h=6, N=1", ""),
        ("d_model=4, h=2", "d_model=48"),
        ("d_model=768, h=3, d_k=256", "d_model=72, d_k=24"),
        ("dim=512, heads=16, dim_head=64", "dim=96, heads=4, dim_head=20"),
        ("dim=4096, n_heads=32, n_kv_heads=8", "dim=96, n_heads=4, n_kv_heads=2"),
        ("dim=4096, n_heads=32, n_kv_heads=32", "dim=96, n_heads=4, n_kv_heads=4"),
        ("dim=4096, n_heads=32, n_kv_heads=1", "dim=96, n_heads=4"),
        ("hidden_size=768, intermediate_size=3072, odd=768", "hidden_size=96, intermediate_size=160, odd=96"),
        ("d_model=512, hidden=2048", "d_model=96, hidden=160"),
        ("src_vocab=9000, tgt_vocab=9000, pad_id=0, eos_id=8999", "src_vocab=53, tgt_vocab=53, eos_id=52"),
        ("src_vocab=8000, tgt_vocab=9000", "src_vocab=53, tgt_vocab=59"),
        ("src_vocab=0, tgt_vocab=4", "src_vocab=53, tgt_vocab=59"),
        ("max_len=8192, sliding_window=4096", "max_len=512, sliding_window=128"),
        ("seq_len=200, max_seq_len=200", "seq_len=64"),
        ("num_experts=64, top_k=6", "num_experts=8, top_k=3"),
        ("n_layers=12, moe_every=3", "n_layers=4"),
        ("n_layers=6, kinds=('a', 'a', 'b', 'a', 'a', 'b')", "n_layers=3, kinds=('a', 'a', 'b')"),
        ("image_size=224, patch_size=16, channels=3, dim=768", "image_size=48, dim=96"),
        ("image_size, patch_size, channels", "image_size=12, patch_size=4, channels=3"),
        ("n_audio_state, n_audio_head, ENC_PF_DIM", "n_audio_state=96, n_audio_head=4, ENC_PF_DIM=160"),
        ("in_channels, spatial_patch_size, lm_vocab_size", "in_channels=3, spatial_patch_size=4, lm_vocab_size=53"),
        ("heads, d_model=30", "heads=2"),
    ],
)
def test_sizes_are_chosen_and_shrunk_with_their_relations_kept(built_as, given, changed):
    assert built_as(module("Net", given)) == f"Net({changed})"


def test_the_hints_are_kept_to(built_as):
    source = module("Net", "d_model=512, h=8, vocab=999")
    assert built_as(source, "--heads", "8", "--pad-id", "998") == "Net(d_model=192)"


@pytest.mark.parametrize(
    ("source", "config"),
    [
        (f"import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Config:\n{FIELDS}", f"Config({SMALL})"),
        (f"import typing\nclass Args(typing.NamedTuple):\n{FIELDS}", f"Args({SMALL})"),
        (f"class Config:\n{FIELDS}", f"Config({SMALL})"),
        (f"class Config:\n{FIELDS.replace('50000', 'None')}", f"Config({SMALL})"),
        ("class Config:\n  def __init__(s): s.d_model, s.n_heads, s.vocab_size = 512, 8, 999\n", f"Config({SMALL})"),
        ("import argparse\nargs = argparse.Namespace(d_model=30, n_heads=5)\nargs.vocab_size = 7\nNet(args)", None),
        ("", "SimpleNamespace(vocab_size=53, d_model=96, n_heads=4)"),
    ],
)
def test_a_configuration_is_found_or_made(built_as, source, config):
    assert built_as(TAKES_CONFIG + source) == f"Net(config={config or 'Namespace()'})"


@pytest.mark.parametrize(
    ("source", "rest"),
    [
        ("", ""),
        ("CONFIG = {'emb_dim': 768, 'n_heads': 12, 'bias': False}", ", bias=False"),
        ("def main():\n  cfg = dict(emb_dim=768, n_heads=12, vocab=len(absent))\n  train(Net(cfg))", ", vocab=53"),
    ],
)
def test_a_dict_serves_code_that_subscripts(built_as, source, rest):
    assert built_as(TAKES_DICT + source) == f"Net(cfg=dict(emb_dim=96, n_heads=4{rest}))"


def test_a_configuration_that_defaults_to_none_is_filled(built_as):
    source = f"class Config:\n{FIELDS}" + module("Net", "config: Config = None")
    assert built_as(source) == f"Net(config=Config({SMALL}))"


def test_a_written_value_is_not_taken_for_a_size_that_is_named(built_as):
    assert built_as(module("Net", "dim=512, heads=8, stride=2", "dim // stride")) == "Net(dim=96, heads=4)"


def test_a_configuration_of_transformers_is_shrunk(built_as):
    pytest.importorskip("transformers")
    source = "from transformers import GPT2Config\n" + module("Net", "config: GPT2Config")
    sizes = "vocab_size=53, n_embd=96, n_layer=2, n_head=4, bos_token_id=52, eos_token_id=52"
    assert built_as(source) == f"Net(config=GPT2Config({sizes}))"


@pytest.mark.parametrize(
    "script",
    [
        "net = Net(Attention(512, 8), True).to('cuda')",
        "W, H = 512, 8\npart = Attention(W, heads=H)\nNet(Attention(8, 2), False)\nnet = Net(part, odd=True)",
        "if __name__ == '__main__':\n  with open('absent') as f:\n    train(Net(Attention(512, 8), True))",
        "def main(w=512):\n  options = {'d_model': w, 'heads': 8}\n  Net(Attention(**options), True)",
        "net = Net(Attention(absent.width, 8), True)",
    ],
)
def test_the_files_own_way_to_build_it_is_preferred(built_as, script):
    source = ATTENTION + module("Net", "first, odd", "self.first = first") + script
    assert built_as(source) == "Net(first=Attention(d_model=96, heads=4), odd=True)"


def test_a_part_that_the_file_shares_stays_shared(built_as, checked):
    built_as(ATTENTION + module("Net", "a, b", "self.a, self.b = a, b") + "one = Attention(8, 2)\nNet(one, one)")
    assert checked[0][0].a is checked[0][0].b


def test_global_sizes_are_shrunk_for_the_check_too(built_as, checked):
    script = "n_embd, n_head = 384, 6\nhead_size = n_embd // n_head\nvocab_size = len(absent)\n"
    source = script + module("Net", "", "self.sizes = n_embd, n_head, head_size, vocab_size")
    assert built_as(source) == "Net(), with vocab_size = 53, head_size = 24, n_embd = 96, n_head = 4"
    assert checked[0][0].sizes == (96, 4, 24, 53)


def test_a_global_configuration_is_shrunk(built_as, checked, write):
    write("settings.py", "n_layers = 12")
    built_as(
        "import settings\nclass C:\n  d_model = 512\n" + module("Net", "", "self.n = C.d_model, settings.n_layers")
    )
    assert checked[0][0].n == (96, 2)


@pytest.mark.parametrize(
    ("parameters", "body", "values"),
    [
        ("koepfe, breite", "self.a = Attention(breite, koepfe)", "koepfe=4, breite=96"),
        ("a, b, c", "self.e = nn.Embedding(a, b), b // c, Attention", "a=53, b=96, c=4"),
        ("causal, activation, z: float", "Attention", "causal=True, activation='relu', z=0.1"),
        (
            "kind, extra, cap",
            "kind == 'mean'; 1 if extra else cap is None; Attention",
            "kind='mean', extra=False, cap=None",
        ),
        ("y, z", "assert y == 4 and z is None; Attention", "y=4, z=None"),
        ("attn", "self.a = attn", "attn=Attention(d_model=96, heads=4)"),
        ("**rest", "self.a = Attention(**rest)", "d_model=96, heads=4"),
    ],
)
def test_unknown_names_are_read_from_their_use_or_tried(built_as, parameters, body, values):
    assert built_as(ATTENTION + module("Net", parameters, body)) == f"Net({values})"


def test_what_cannot_be_built_shows_the_error_and_the_call(write, checked):
    (report,) = reports(write("net.py", HEAD + module("Net", "d_model=512", "1 / 0")))
    assert report["error"].split("\n")[:2] == ["ZeroDivisionError: division by zero", "At net.py:6"]
    assert "It was built as Net(d_model=96)." in report["error"]


def test_what_cannot_be_built_small_keeps_its_widths(built_as):
    assert built_as(module("Net", "d_model=128, N=6", "assert d_model % 64 == 0")) == "Net(N=2)"


def test_a_scale_that_is_written_out_is_judged_at_its_own_width(write, inline):
    source = ATTENTION.replace("q.size(-1) ** 0.5", "8") + "Attention(128, 2)"
    (report,) = reports(write("net.py", HEAD + source))
    assert (report["verdict"], report["built_as"]) == ("conforms", "Attention(d_model=128, heads=2)")


def test_a_size_of_another_meaning_is_not_taken_for_an_old_width(built_as):
    source = module("Net", "d_model=512, h=8, max_len=64", "self.e = nn.Embedding(max_len, 2)", "sample = 'deviating'")
    assert built_as(source) == "Net(d_model=96, h=4)"


def test_a_fault_that_a_guess_may_have_caused_is_not_reported(write, checked):
    source = module("Net", "bias, t", "assert t == 4", "sample = 'deviating'")
    (report,) = reports(write("net.py", HEAD + source))
    assert report["verdict"] == "unchecked" and "depends on bias, t, which had to be guessed" in report["error"]


def test_a_fault_that_is_there_whatever_is_guessed_is_reported(write, inline):
    (report,) = reports(write("net.py", HEAD + UNSCALED.replace("heads):", "heads, t):")))
    assert report["verdict"] == "deviates"


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        (ATTENTION.replace("super().__init__()", "pass"), "deviates"),
        (ATTENTION.replace("= heads,", "= haeds,"), "deviates"),
        (ATTENTION.replace("nn.Linear(d_model, d", "nn.linear(d_model, d"), "deviates"),
        (ATTENTION.replace("= heads,", "= late,") + "def main():\n  global late\n  late = 2", "unchecked"),
    ],
    ids=["no super", "a typo", "a typo in torch", "set from afar"],
)
def test_a_constructor_is_blamed_only_for_what_no_arguments_avoid(write, checked, source, verdict):
    whole, part = reports(write("net.py", HEAD + source + "\n" + module("Net", "", "self.a = Attention(8, 2)")))
    assert (whole["verdict"], part["part_of"]) == (verdict, "Net")
    assert [each["places"][0]["line"] for each in whole["findings"]] == [7] * (verdict == "deviates")


def test_a_size_that_a_later_experiment_reuses_keeps_its_value(built_as, checked):
    built_as("d_model, heads = 30, 5\n" + module("Net", "", "self.n = d_model, heads") + "d_model = 12")
    assert checked[0][0].n == (30, 5)


def test_a_global_from_data_gets_a_value_by_its_use(built_as):
    source = "largest = max(absent)\n" + module("Net", "", "self.e = nn.Embedding(largest + 1, 8)")
    assert built_as(source) == "Net(), with largest = 53"


def test_a_name_for_the_vocabulary_is_the_width_where_it_is_used_as_that(built_as):
    source = module("Net", "vocab_size=999, num_embeddings=384", "self.e = nn.Embedding(vocab_size, num_embeddings)")
    assert built_as(source) == "Net(vocab_size=53, num_embeddings=96)"


def test_the_files_own_call_of_a_class_in_lower_case_is_followed(built_as):
    assert built_as(module("net", "shape", "a, b = shape") + "net((5, 8))") == "net(shape=(5, 8))"


def test_defaults_behind_a_factorys_keywords_are_shrunk(built_as):
    factory = "def make(**more):\n  options = {'N': 6}\n  options.update(more)\n  return Net(**options)"
    assert built_as(module("Net", "d_model=512, N=6") + factory) == "make(d_model=96, N=2)"


def test_a_script_that_was_a_notebook_may_keep_its_shell_lines(built_as):
    assert built_as("!pip install absent\n" + module("Net", "d_model=512")) == "Net(d_model=96)"


def test_a_compiled_function_is_loaded_as_it_is_written(built_as, checked):
    built_as("@torch.compile(dynamic=True)\ndef half(x): return x / 2\n" + module("Net", "n=1", "self.half_ = half"))
    assert not hasattr(checked[0][0].half_, "__wrapped__")


def test_settings_may_come_in_groups(built_as):
    source = module("Net", "config", "config.body['num_layers'], config.patches.size, config.patches.get('grid')")
    assert (
        built_as(source) == "Net(config=SimpleNamespace(body=Settings(num_layers=2), patches=Settings(patch_size=4)))"
    )


def test_a_script_beside_the_file_shows_what_a_name_does_not(built_as, write):
    table = "import torch\ndef positions(d_model): return torch.zeros(d_model)\n"
    write("train.py", f"from net import Net\n{table}Net(positions(512), 512)\nwhile True: pass")
    assert built_as(module("Net", "table, d_model")) == "Net(table=positions(d_model=96), d_model=96)"


def test_a_pad_id_is_given_where_its_default_does_not_work(built_as):
    assert built_as(module("Net", "pad_idx=None", "pad_idx + 1")) == "Net(pad_idx=0)"


def rows(write, source):
    found = reports(write("net.py", HEAD + source))
    return [
        (each["target"][7:], each["part_of"] or ("skipped" if each["skipped"] else each["verdict"])) for each in found
    ]


def test_the_whole_model_leads_and_its_parts_are_judged_inside_it(write, checked):
    block = module("Block", "inner", "self.inner = inner")
    source = f"{ATTENTION}{block}def build(w=512, h=8):\n  model = Block(Attention(w, h))\n  return model"
    assert rows(write, source) == [("build", "conforms"), ("Attention", "build"), ("Block", "build")]
    assert len(checked) == 1


def test_the_parts_of_an_unchecked_model_are_taken_out_of_it(write, checked):
    source = ATTENTION + module("Net", "", "self.a = Attention(30, 5)", "sample = 'unchecked'")
    assert rows(write, source) == [("Net", "unchecked"), ("Attention", "conforms")]
    assert reports("net.py")[1]["built_as"] == "Net().a"


@pytest.mark.parametrize(("outer", "row"), [("conforming", "deviates"), ("deviating", "Net")])
def test_an_attention_with_a_mask_is_also_checked_alone(write, checked, outer, row):
    source = ATTENTION.replace("self, x)", "self, x, mask=None)") + "    sample = 'deviating'\n"
    source += module("Net", "", "self.a = Attention(30, 5)", f"sample = {outer!r}")
    assert rows(write, source)[1] == ("Attention", row)


def test_a_class_that_the_model_names_but_does_not_hold_is_checked_alone(write, checked):
    assert rows(write, ATTENTION + module("Net", "", "Attention")) == [("Net", "conforms"), ("Attention", "conforms")]


@pytest.mark.parametrize(("name", "code"), [("Loss", 0), ("PositionalEncoding", 2), ("OtherAttention", 2)])
def test_only_what_is_no_part_of_a_transformer_may_stay_unchecked(write, checked, name, code):
    other = module(name, "", "pass", "sample = 'unchecked'")
    result = invoke("check", write("net.py", HEAD + other + ATTENTION))
    assert result.exit_code == code and ("Skipped: Loss" in result.stdout) == (code == 0)
    assert invoke("check", write("net.py", HEAD + other)).exit_code == 2


def test_the_functions_that_learners_write_are_offered_as_they_are(write, checked):
    names = "weigh(q, k, v)", "causal_mask(size)", "apply_rotary(x)", "plot_attention(x)", "get_batch(x)"
    reports(write("net.py", "".join(f"def {name}: return 0\n" for name in names)))
    assert [function.__name__ for function, _ in checked] == ["weigh", "causal_mask", "apply_rotary"]


def test_a_model_without_a_class_of_its_own_is_found(built_as):
    source = ATTENTION + "model = nn.Sequential(nn.Embedding(999, 512), Attention(512, 8))"
    assert built_as(source).startswith("nn.Sequential(nn.Embedding(num_embeddings=53, embedding_dim=96), Attention(")


def test_a_cause_that_two_models_share_is_spelt_out_once(write, checked):
    models = (module(name, "", "self.a = Attention(8, 2)", "sample = 'deviating'") for name in "AB")
    text = invoke("check", write("net.py", HEAD + ATTENTION + "".join(models))).stdout
    assert text.count("Fix:") == 1 and "It is the same line as in net.py:A." in text


def test_a_length_that_also_serves_as_the_base_is_kept(write, inline):
    table = "angles = torch.arange(max_len)[:, None] * max_len ** (-torch.arange(0, d_model, 2) / d_model)"
    body = f"{table}; self.register_buffer('pe', torch.stack([angles.sin(), angles.cos()], -1).flatten(1))"
    forward = "def forward(self, x): return x + self.pe[: x.size(1)]"
    (report,) = reports(write("net.py", HEAD + module("Positions", "d_model=16, max_len=10000", body, forward)))
    assert report["verdict"] == "conforms"
