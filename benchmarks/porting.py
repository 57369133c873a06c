"""The commands `transfer` and `compare --loaded` at real sizes: `python benchmarks/porting.py [CASE ...]`.

It needs transformers. The case `7b` writes 27 GB to a temporary folder, and runs only if it is named.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers as hf
from common.measure import Figure, import_seconds, report
from safetensors.torch import save_file

PORTS = Path(__file__).parents[1] / "tests" / "ecosystem" / "ports.py"
RELEASED = {  # the original, the port, and the targets in imports and in GB
    "smollm": ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "Llama()", 10, 1.5),
    "vit": ("hf:google/vit-base-patch16-224", "Vit()", None, None),
    "whisper": ("hf:openai/whisper-tiny", "Whisper()", None, None),
}
SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 64}
SIZES |= {"intermediate_size": 11008}
DEPTHS = {"2b": 8, "7b": 32}


def random_llama(folder: Path, depth: int) -> tuple[str, str, None, float]:
    """In bfloat16, with a shard for each layer."""
    config = hf.LlamaConfig(**SIZES, num_hidden_layers=depth, rope_theta=100_000, rms_norm_eps=1e-5, dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in hf.LlamaForCausalLM(config).state_dict().items()}
    files = {name: f"{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors" for name in shapes}
    for file in {*files.values()}:
        drawn = {
            name: torch.randn(shapes[name]) / 64 + (len(shapes[name]) == 1) for name in files if files[name] == file
        }
        save_file({name: each.bfloat16() for name, each in drawn.items()}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return str(folder), f"Llama(*{[*SIZES.values(), depth]}).bfloat16()", None, 4


def command(*arguments: str) -> tuple[float, float]:
    """Its CPU seconds and its peak in GB, with the worker that it starts."""
    process = subprocess.Popen([sys.executable, "-c", "from transformer_spec.cli import app; app()", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def figures(cases: list[str]) -> Iterator[Figure]:
    unit = import_seconds()
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            original, port, imports, memory = RELEASED.get(case) or random_llama(Path(folder, "model"), DEPTHS[case])
            both, out = (original, f"{PORTS}:{port}"), f"{folder}/port.safetensors"
            for name, *options in ("transfer", "--out", out), ("compare", "--loaded", "--port-weights", out):
                seconds, peak = command(name, *both, *options)
                yield Figure(f"{case}, {name}: imports", seconds / unit, "at most" if imports else None, imports or 0)
                yield Figure(f"{case}, {name}: peak GB", peak, "at most" if memory else None, memory or 0)


if __name__ == "__main__":
    report(figures(sys.argv[1:] or [*RELEASED, "2b"]))
