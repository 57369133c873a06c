"""From the text of a target to a module."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from transformer_spec import impl
from transformer_spec.targets.build import build
from transformer_spec.targets.errors import TargetError, describe
from transformer_spec.targets.sizes import guess
from transformer_spec.targets.target import classes, evaluate, load, split

NET = "from torch import nn\nclass Net(nn.Module): pass\n"


def error_of(function, *arguments):
    with pytest.raises((Exception, SystemExit)) as caught:
        function(*arguments)
    return describe(caught.value)


@pytest.mark.parametrize(
    ("source", "expression"),
    [
        ("a.py", "Net"),
        (r"C:\my work\a.py", "Net(8, 2)"),
        ("a.py.d/b.py", "lambda: Net({'file': 'c.py:'})"),
        ("torch.nn", "Linear(2, 3)"),
        ("pkg.python", "Net"),
    ],
)
def test_a_target_splits_at_the_right_colon(source, expression):
    assert split(f"{source}:{expression}") == (source, expression)
    assert split(source) == (source, "")


@pytest.mark.parametrize("target", ["", "work/", ":Net", "model.pt", "my notes.txt"])
def test_other_things_are_refused_with_the_forms(write, target):
    write("model.pt", "")
    assert "file.py:EXPR" in error_of(split, target)


@pytest.mark.parametrize("name", ["net.py", "作业 1/my net.py", "net.v2.py", "inspect.py"])
def test_a_file_loads_beside_its_siblings_without_running_its_script(write, name):
    write(Path(name).with_name("sibling.py"), NET.replace("Net", "Imported"))
    script = "from __future__ import annotations\nimport dataclasses\nfrom sibling import Imported\n"
    script += f"{NET}Alias = Net\n@dataclasses.dataclass\nclass Config:\n  width: int\nif __name__ == '__main__': 1 / 0"
    assert classes(load(write(name, "\ufeff" + script))) == ["Net"]
    assert sys.modules["inspect"] is inspect


@pytest.mark.parametrize("source", ["src/pkg/sub/net.py", "src.pkg.sub.net"])
def test_a_file_in_a_package_keeps_its_relative_imports(write, source):
    write("src/pkg/__init__.py", "WIDTH = 6")
    write("src/pkg/sub/__init__.py", "")
    write("src/pkg/sub/net.py", "from .. import WIDTH")
    assert evaluate(load(source), "nn.Linear(WIDTH, 2)").in_features == 6


def test_what_is_missing_is_named(write):
    assert error_of(load, "gone.py") == "There is no file gone.py."
    assert error_of(load, "gone.net").startswith("There is no module gone.net.")
    write("needy.py", "import gone")
    assert error_of(load, "needy") == "ModuleNotFoundError: No module named 'gone'\nAt needy.py:1\n    import gone"
    assert error_of(evaluate, load(write("net.py", NET)), "net") == "It defines no net. Did you mean Net?"


@pytest.mark.parametrize(
    ("line", "first"),
    [
        ("nn.MultiheadAttention(7, 2)", "AssertionError: embed_dim must be divisible"),
        ("x = (", "SyntaxError: '(' was never closed"),
        ("raise SystemExit(0)", "SystemExit: 0"),
    ],
)
def test_an_error_is_shown_at_the_users_line(write, line, first):
    lines = error_of(load, write("net.py", f"{NET}{line}\n")).split("\n")
    assert lines[0].startswith(first) and lines[1:3] == ["At net.py:3", f"    {line}"]


@pytest.mark.parametrize(
    ("signature", "values"),
    [
        ("d_model, nhead, dim_feedforward, dropout, *rest, bias=True, **more", [56, 4, 80, 0.1]),
        ("h, size, N", [4, 56, 2]),
        ("n_head, d_model, d_k, d_v, d_inner", [4, 56, 14, 14, 80]),
        ("n_embd, n_layer, block_size, attn_pdrop", [56, 2, 64, 0.1]),
        ("embed_size, heads, forward_expansion, device", [56, 4, 3, "cpu"]),
        ("hidden_size, num_attention_heads, intermediate_size, layer_norm_eps", [56, 4, 80, 1e-5]),
        ("d_model, hidden, drop_prob", [56, 80, 0.1]),
        ("input_dim, hid_dim, n_heads, pf_dim", [56, 56, 4, 80]),
        ("num_hiddens, ffn_num_hiddens, num_blks", [56, 80, 2]),
        ("src_vocab_size, trg_vocab_size, src_pad_idx, max_seq_len", [53, 59, 0, 64]),
        ("enc_voc_size, dec_voc_size, n_position, tgt_sequence_size", [53, 59, 64, 64]),
        ("ntoken, ninp, nhid, nlayers", [53, 56, 80, 2]),
        ("num_embeddings, embedding_dim, num_encoder_layers", [53, 56, 2]),
        ("word_emb_dim, num_heads=5", [70]),
        ("heads, head_dim, dim=30", [2, 15]),
        ("dim, heads, dim_head=64", [256, 4]),
        ("config, layer, causal, feed_forward, embedding", [...] * 5),
    ],
)
def test_arguments_are_read_from_their_names(signature, values):
    assert list(guess(inspect.signature(eval(f"lambda {signature}: 0")).parameters).values()) == values


def test_chosen_arguments_agree_with_the_hints():
    built = build(lambda width, /, heads, pad_id: nn.MultiheadAttention(width, heads), {"heads": 3, "pad_id": 1})
    assert (built.module.num_heads, built.call) == (3, "<lambda>(width=42, heads=3, pad_id=1)")


def test_instances_classes_and_factories_become_modules():
    module = nn.Identity()
    assert build(module, {}).module is module and build(lambda: module, {}).module is module
    assert build(impl.MultiheadAttention, {}).call == "MultiheadAttention(word_emb_dim=56, nheads=4)"


def test_a_table_function_is_passed_on():
    for table in (lambda max_len, d_model: torch.zeros(max_len, d_model)), (lambda a, b: torch.zeros(a, b)):
        assert build(table, {}).module is table


def test_an_ambiguous_class_shows_the_call_to_write():
    assert error_of(build, nn.TransformerEncoder, {}).split("\n") == [
        "Cannot tell what to pass for encoder_layer. Write the call out:",
        "TransformerEncoder(encoder_layer=..., num_layers=2)",
    ]


def test_a_constructor_that_fails_shows_what_it_was_given():
    assert "It was built as <lambda>(width=56)." in error_of(build, lambda width: 1 / 0, {})


@pytest.mark.parametrize(("value", "said"), [(3, "type int"), (dict, "class dict"), (lambda: None, "type NoneType")])
def test_other_values_are_refused(value, said):
    with pytest.raises(TargetError, match=said):
        build(value, {})
