"""The commands `compare` and `transfer`, and their JSON."""

import json
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from data.modules import EXAMPLES, Fused, Llama, Port

from transformer_spec.commands import weight_files

LLAMA, PORT = (f"{EXAMPLES.parent / 'porting' / name}" for name in ("original.py:Llama", "port.py:Port"))
RIGHT = f"{PORT}(500_000, 1e-6)"
FUSED = f"{Path(__file__).parents[1] / 'data' / 'modules.py'}:Fused"


def test_compare_gives_json_and_a_page(invoke):
    code, output = invoke("compare", LLAMA, PORT, "--json", "--html", "report.html")
    data = json.loads(output)
    assert (code, data["verdict"]) == (1, "differs")
    assert [each["topic"] for each in data["differences"]] == ["eps", "rotary"]
    assert "Error by layer and step" in Path("report.html").read_text()


def test_transfer_writes_a_state_dict_that_compare_accepts(invoke):
    old, new, ids = Llama(), Port(), torch.arange(12).view(2, 6)
    safetensors.torch.save_model(old, "old.safetensors")
    code, output = invoke(
        "transfer", LLAMA, RIGHT, "--weights", "old.safetensors", "--out", "new.safetensors", "--json"
    )
    assert code == 0
    queries = {"from": ["layers.0.q_proj.weight"], "to": ["blocks.0.wqkv.weight"], "how": "rearranged"}
    assert {"role": "encoder.0.self.q.weight", **queries} in json.loads(output)["mapping"]
    new.load_state_dict(safetensors.torch.load_file("new.safetensors"))
    torch.testing.assert_close(new(ids), old(ids))
    files = "--weights", "old.safetensors", "--port-weights", "new.safetensors"
    assert invoke("compare", LLAMA, RIGHT, "--loaded", *files)[0] == 0


def test_a_port_that_has_loaded_nothing_does_not_pass_by_its_seed(invoke):
    code, output = invoke("compare", FUSED, FUSED, "--loaded")
    assert code == 1
    assert "Never loaded" in output


@pytest.mark.parametrize(
    ("arguments", "exit_code", "reason"),
    [
        (["transfer", FUSED, f"{FUSED}(heads=4)", "--out", "a.safetensors"], 1, "Nothing was transferred"),
        (["transfer", FUSED, FUSED, "--out", "old.safetensors"], 2, "pass --overwrite"),
        (["transfer", FUSED, FUSED, "--out", "a.py"], 2, "ends in .safetensors"),
        (["transfer", FUSED, FUSED, "--out", "no/a.safetensors"], 2, "Cannot write"),
        (["transfer", FUSED, FUSED, "--out", "a.safetensors", "--weights", "a.pt"], 2, "must be a safetensors file"),
        (["transfer", LLAMA, RIGHT, "--out", "a.safetensors", "--weights", "old.safetensors"], 2, "it lacks embed"),
        (["compare", FUSED, FUSED, "--weights", "old.safetensors"], 2, "Pass --loaded"),
        (["compare", FUSED, FUSED, "--html", "a.py"], 2, "ends in .html"),
        (["compare", FUSED, LLAMA], 2, "has token ids, expected width 8"),
        (["verify", FUSED, "nowhere", "--json"], 2, '"verdict": "unchecked"'),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(invoke, arguments, exit_code, reason):
    safetensors.torch.save_model(Fused(), "old.safetensors")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    code, output = invoke(*arguments)
    assert code == exit_code and reason in output, output
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_weights_are_read_from_shards_and_written_with_the_usual_mode(invoke):
    state = Fused().state_dict()
    shards = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(state)}
    Path("old").mkdir()
    for shard in set(shards.values()):
        safetensors.torch.save_file({name: state[name] for name in state if shards[name] == shard}, f"old/{shard}")
    (index := Path("old/model.safetensors.index.json")).write_text(json.dumps({"weight_map": shards}))
    for given in "old", index:
        assert invoke("transfer", FUSED, FUSED, "--weights", given, "--out", "new.safetensors", "--overwrite")[0] == 0
        torch.testing.assert_close(safetensors.torch.load_file("new.safetensors"), dict(state))
    assert Path("new.safetensors").stat().st_mode == index.stat().st_mode
    assert sorted(each.name for each in Path().iterdir()) == ["new.safetensors", "old"]


def test_separate_weights_are_not_loaded_into_a_tied_pair():
    tied = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_model(tied, file := Path(folder, "apart.safetensors"))
        tied[1].weight = tied[0].weight
        with pytest.raises(ValueError, match="0.weight and 1.weight differ"):
            weight_files.read(tied, file)
