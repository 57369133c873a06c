"""Time and memory of `transfer` at real sizes: `python benchmarks/porting.py [distilgpt2 | billion]`.

It needs transformers. Run one case to a process, since the peak of memory is the process's.
"""

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers as hf
from common.measure import Figure, import_seconds, peak_resident_bytes, report, seconds
from torch import nn

from transformer_spec import transfer

PORTS = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "ecosystem" / "ports.py"))


def distilgpt2() -> tuple[nn.Module, nn.Module]:
    return hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_safetensors=True), PORTS["Gpt"]()


def billion() -> tuple[nn.Module, nn.Module]:
    """Random weights in bfloat16."""
    sizes = {"vocab_size": 32000, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes |= {"intermediate_size": 8192, "num_hidden_layers": 15}
    config = hf.LlamaConfig(**sizes, rope_theta=100_000, rms_norm_eps=1e-5)
    torch.set_default_dtype(torch.bfloat16)
    both = hf.LlamaForCausalLM(config), PORTS["Llama"](*sizes.values())
    torch.set_default_dtype(torch.float32)
    return both


def figures(case: str) -> Iterator[Figure]:
    unit, (original, port) = import_seconds(), {"distilgpt2": distilgpt2, "billion": billion}[case]()
    bound = "at most" if case == "distilgpt2" else None
    yield Figure("parameters, in millions", sum(each.numel() for each in original.parameters()) / 1e6)
    yield Figure("time of transfer, in torch imports", seconds(lambda: transfer(original, port)) / unit, bound, 8)
    yield Figure("peak memory in all, in GB", peak_resident_bytes() / 1e9, bound, 2)


if __name__ == "__main__":
    report(figures([*sys.argv, "distilgpt2"][1]))
