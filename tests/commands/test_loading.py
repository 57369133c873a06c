"""From a bare path, only what the model's definitions need is run."""

import os
import socket
from pathlib import Path

import pytest
import torch
from commands.support import ATTENTION, HEAD, UNSCALED, invoke, module, notebook, reports

from transformer_spec.targets.loading import folders, program
from transformer_spec.targets.loading.project import opened

KEEPS = module("Net", "", "self.value = value")


def value_of(write, checked, script, after=""):
    (report,) = reports(write("net.py", HEAD + script + "\n" + KEEPS + after))
    assert report["error"] is None
    return checked[0][0].value


@pytest.mark.parametrize(
    ("script", "value"),
    [
        ("a = 1\nvalue = a + 1\na = 5", 2),
        ("value = 1\nvalue += 2", 3),
        ("value = {}\nvalue['a'] = 1\nvalue.update(b=2)", {"a": 1, "b": 2}),
        ("value = []\nfor i in range(2): value.append(i)", [0, 1]),
        ("a, value = 1, 2\nif a: value = 3", 3),
        ("try:\n  import absent\n  value = 1\nexcept ImportError:\n  value = 2", 2),
        ("import absent, math\nvalue = math.floor(2.5)", 2),
        ("from math import *\nvalue = floor(2.5)", 2),
        ("def f(x: absent.Type) -> Gone: return g()\ndef g(): return 7\nvalue = f(0)", 7),
        ("if __name__ == '__main__':\n  value = 4", 4),
        ("value = 1\nif __name__ == '__main__':\n  value = 4", 1),
        ("value = 1\nvalue = 1 / 0", 1),
        (
            "import argparse\np = argparse.ArgumentParser()\np.add_argument('-a', default=3)\nvalue = p.parse_args().a",
            3,
        ),
        ("device = 'cuda:0'\nvalue = torch.ones(1, device='cuda').cuda().to(device).to('cuda').item()", 1),
        ("vocab_size = len(open('absent.txt').read())\nvalue = vocab_size", 53),
        ("words = open('absent.txt')\nvalue = len(words), words.pad_id", (53, 0)),
        ("from absent import *\nvalue = n_heads", 4),
    ],
)
def test_a_needed_name_has_the_value_that_the_file_gives_it(write, checked, script, value):
    assert value_of(write, checked, script) == value


@pytest.mark.parametrize(
    "line",
    [
        "import absent",
        "text = open('absent.txt').read()",
        "while True: pass",
        "raise SystemExit",
        "open('net.py', 'w')",
        "for step in range(10**12):\n  loss = torch.ones(1, requires_grad=True)\n  loss.backward()\n  value = 2",
        "class Data(torch.utils.data.Dataset):\n  rows = open('net.py', 'w')",
    ],
)
def test_the_rest_of_the_script_is_not_run(write, checked, line):
    assert value_of(write, checked, "value = 1", f"{line}\n") == 1
    assert Path("net.py").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("nn.Linear(1, 1)(torch.ones(1)).backward()", "It trains"),
        ("torch.optim.SGD([torch.ones(1)]).step()", "It trains"),
        ("__import__('os').system('exit')", "It starts a program"),
        ("__import__('pickle').loads(b'cos\\nsep\\n.')", "It loads a pickle"),
        ("nn.Embedding(10**5, 10**3)", "over 60,000,000 parameters"),
        ("absent.read()", "No module named 'absent'"),
    ],
)
def test_a_needed_statement_that_does_more_than_define_is_stopped(write, checked, expression, said):
    (report,) = reports(write("net.py", f"{HEAD}import absent\ntable = {expression}\n{module('Net', '', 'table[0]')}"))
    assert said in report["error"] and "net.py:" in report["error"] and not checked


@pytest.mark.parametrize(
    "function",
    [
        "def get_model():\n  model = Attention(8, 2)\n  fit(model)\n  return model",
        "def build_model(state_dict):\n  model = Attention(8, 2)\n  model.load_state_dict(state_dict)\n  return model",
        "def from_pretrained(name):\n  return Attention(*SIZES[name])",
    ],
)
def test_a_function_that_trains_or_loads_is_no_factory(write, checked, function):
    helper = "def fit(net):\n  net(torch.ones(1, 2, 8)).sum().backward()\n"
    found = reports(write("net.py", f"{HEAD}{ATTENTION}{helper}{function}"))
    assert [(each["target"], each["error"]) for each in found] == [("net.py:Attention", None)]


def test_a_module_in_a_notebook_can_be_named(write, checked):
    write("work.ipynb", notebook(HEAD, "%%file parts.py\n" + ATTENTION, "WIDTH = 12\n1 / 0"))
    for expression in "Attention", "Attention(WIDTH, 3)":
        assert reports(f"work.ipynb:{expression}")[0]["error"] is None
    assert [each.heads for each, _ in checked] == [4, 3]
    assert "Did you mean Attention" in reports("work.ipynb:Atention")[0]["error"]


def test_a_siblings_usage_text_is_not_shown(write, checked):
    script = "import argparse\nfrom net import Net\np = argparse.ArgumentParser()\np.add_argument('data')\n"
    write("train.py", f"{script}args = p.parse_args()\nmodel = Net(args.data)")
    result = invoke("check", write("net.py", HEAD + module("Net", "odd")))
    assert "usage" not in result.output and checked


def test_nothing_is_downloaded(write, checked):
    with socket.create_server(("127.0.0.1", 0)) as server:
        body = f"__import__('socket').create_connection({server.getsockname()})"
        (report,) = reports(write("net.py", HEAD + module("Net", "", body)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "It uses the network" in report["error"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no timer for CPU time")
def test_a_needed_statement_that_never_ends_is_stopped(write, checked, monkeypatch):
    monkeypatch.setattr(program, "SECONDS", 0.05)
    with opened() as project:
        script = project.open(Path(write("net.py", "vocab_size = 0\nwhile True: vocab_size = 7\n")).resolve())
        assert script.value("vocab_size") == 7


def test_a_library_that_forward_needs_and_lacks_is_no_fault(write, inline):
    source = HEAD + "from absent import softmax\n" + ATTENTION.replace("scores.softmax(-1)", "softmax(scores)")
    (report,) = reports(write("net.py", source))
    assert report["verdict"] == "unchecked" and "No module named 'absent'\nAt net.py:3" in report["error"]


def test_a_model_whose_base_is_missing_is_not_passed_over(write, checked):
    source = HEAD + ATTENTION + "import absent\nclass Model(absent.Base):\n  def forward(self): pass"
    assert invoke("check", write("net.py", source)).exit_code == 2


@pytest.mark.parametrize(
    ("path", "imports"),
    [
        ("net.py", "from sibling import value"),
        ("net.py", "from sibling import *"),
        ("net.py", "import sibling\nvalue = sibling.value"),
        ("net.py", "from .sibling import value"),
        ("a.b/net.py", "from sibling import value"),
        ("models/deep/net.py", "from sibling import value"),
        ("models/net.py", "from ..sibling import value"),
        ("net.py", "import sys\nsys.path.append('far/away')\nfrom distant import value"),
    ],
)
def test_the_files_around_it_are_run_as_sparingly(write, checked, path, imports):
    for name in "sibling.py", "far/away/distant.py":
        write(name, "import absent\nvalue = 9\nraise SystemExit")
    reports(write(path, f"{HEAD}{imports}\n{KEEPS}"))
    assert checked[0][0].value == 9


def test_a_module_can_be_named_as_it_is_imported(write, checked):
    write("course/__init__.py", "value = 3")
    write("course/net.py", f"{HEAD}from . import value\n{KEEPS}")
    assert reports("course.net")[0]["target"] == "course.net:Net" and checked[0][0].value == 3
    assert "no file, folder or module course.gone" in reports("course.gone")[0]["error"]


def test_a_named_target_is_still_imported_whole(write, checked):
    assert "No module named 'absent'" in reports(write("net.py", f"import absent\n{HEAD}{KEEPS}") + ":Net")[0]["error"]


def test_a_notebooks_last_definition_counts_and_its_finding_names_the_cell(write, inline):
    cells = f"!pip install torch\n%matplotlib inline\n{HEAD}", ATTENTION, "%%bash\nx=(", "1 / 0", f"\n%%time{UNSCALED}"
    (report,) = reports(write("work.ipynb", notebook(*cells)))
    place = report["findings"][0]["places"][0]
    assert (report["verdict"], place["file"]) == ("deviates", f"{Path('work.ipynb').resolve()}:cell 6")
    assert place["code"] == cells[-1].split("\n")[place["line"] - 1].strip() != ""


def test_a_broken_cell_does_not_leave_an_earlier_draft_to_be_judged(write, checked):
    (report,) = reports(write("work.ipynb", notebook(HEAD, ATTENTION, ATTENTION.replace("q @ k", "q @ @ k"))))
    assert report["error"].startswith("SyntaxError: invalid syntax\nAt work.ipynb:cell 4:9") and not checked


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.ipynb", "{", "cannot be read as a notebook"),
        ("a.ipynb", "[1]", "cannot be read as a notebook"),
        ("a.py", "x = (", "SyntaxError: '(' was never closed\nAt a.py:1"),
        ("a.py", "", "defines no nn.Module class"),
        ("a.pt", "", "neither a Python file nor a notebook"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(write, checked, name, text, said):
    assert said in reports(write(name, text))[0]["error"]


def test_a_folder_gives_each_model_once_with_its_parts(write, checked):
    write("repo/layers/attention.py", HEAD + ATTENTION)
    write("repo/layers/__init__.py", "from .attention import Attention")
    write(
        "repo/model.py", f"{HEAD}from layers import Attention\n" + module("Model", "w, z", "self.a = Attention(w, 5)")
    )
    write("repo/train.py", "from model import Model\nmodel = Model(30, 5)\nwhile True: pass")
    write("repo/other/work.ipynb", notebook(HEAD, ATTENTION))
    write("repo/other/broken.py", "import torch\n(")
    for ignored in "repo/.hidden/a.py", "repo/env/a.py", "repo/tests/a.py", "repo/test_a.py":
        write(ignored, HEAD + ATTENTION)
    write("repo/env/pyvenv.cfg", "")
    assert [(Path(each["target"]).as_posix(), each["built_as"], each["part_of"]) for each in reports("repo")] == [
        ("repo/model.py:Model", "Model(w=30, z=5)", None),
        ("repo/layers/attention.py:Attention", None, "Model"),
        ("repo/other/broken.py", None, None),
        ("repo/other/work.ipynb:Attention", "Attention(d_model=96, heads=4)", None),
    ]


def test_a_folder_that_is_empty_or_too_large_is_refused(write, checked, monkeypatch):
    write("repo/a.py", "")
    assert "defines no nn.Module" in reports("repo")[0]["error"]
    monkeypatch.setattr(folders, "MOST_FILES", 0)
    assert "Name a folder inside it" in reports("repo")[0]["error"]


def test_a_saved_model_of_transformers_is_loaded_with_its_weights(write, checked):
    hf = pytest.importorskip("transformers")
    saved = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11, n_positions=9))
    saved.save_pretrained("saved")
    assert [each["error"] for each in reports("saved", "hf:saved")] == [None, None]
    assert all(torch.equal(loaded.lm_head.weight, saved.lm_head.weight) for loaded, _ in checked)
    config = Path("saved/config.json")
    write(config, config.read_text(encoding="utf-8").replace('"n_layer": 1', '"n_layer": 2'))
    assert "it lacks 12 of its weights" in reports("saved")[0]["error"]
    write(config, config.read_text(encoding="utf-8").replace('"n_layer": 2', '"n_layer": 0'))
    assert "has no place for 11 of its weights" in reports("saved")[0]["error"]
    write(config, config.read_text(encoding="utf-8").replace("GPT2LMHeadModel", "GPT2WithMore"))
    assert "has no architecture GPT2WithMore" in reports("saved")[0]["error"]
    write("saved/model.py", HEAD + ATTENTION)
    assert reports("saved")[0]["target"].endswith("model.py:Attention")
    Path("saved/model.py").unlink()
    Path("saved/model.safetensors").rename("saved/pytorch_model.bin")
    assert "Only safetensors are read" in reports("saved")[0]["error"]


def test_a_revision_is_passed_on_and_no_conversion_is_asked_for(write, checked, monkeypatch):
    hf, asked = pytest.importorskip("transformers"), []
    monkeypatch.setattr(hf.AutoConfig, "from_pretrained", lambda name, revision, **_: asked.append((name, revision)))
    monkeypatch.setattr(hf.utils, "cached_file", lambda name, file, revision: asked.append((name, revision)))
    monkeypatch.setattr(hf.PreTrainedModel, "from_pretrained", None)
    assert "No model.safetensors was found" in reports("hf:some/model@v2")[0]["error"]
    assert set(asked) == {("some/model", "v2")}


def test_without_transformers_the_extra_is_named(checked, monkeypatch):
    monkeypatch.setattr("transformer_spec.targets.pretrained.find_spec", lambda name: None)
    assert "pip install 'transformer-spec[hf]'" in reports("hf:saved")[0]["error"]


@pytest.mark.parametrize("marker", ["model/__init__.py", "README.md"])
def test_a_file_that_is_named_as_its_folder_imports_from_that_folder(write, checked, marker):
    write(marker, "")
    write("model/sizes.py", "value = 7\n")
    (report,) = reports(write("model/model.py", HEAD + "from model.sizes import value\n" + KEEPS))
    assert report["error"] is None and checked[0][0].value == 7
