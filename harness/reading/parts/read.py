"""Explain each stage of a traced pass on its own, so that faults add up instead of multiplying."""

from torch import nn

from ...calling.hints import stated
from ...core.weights import members
from .attention.cut import AttentionCut
from .attention.read import read_attention
from .axes import canonical
from .cuts import ActivationCut, Cuts
from .feedforward.cut import FeedForwardCut
from .feedforward.experts import read_experts
from .feedforward.experts_cut import ExpertsCut
from .feedforward.read import read_feed_forward
from .flow import Cut
from .norm.cut import NormCut
from .norm.read import Known, read_norm
from .part import Part, Sort


def read_parts(cuts: Cuts, module: nn.Module) -> list[Part]:
    flow, norms = cuts.flow, Known()
    scalars = {value for name, value in stated(module) if "scalar" in name and value > 1}

    def read(stage: Cut) -> Part:
        if isinstance(stage, AttentionCut):
            return read_attention(flow, stage, scalars)
        if isinstance(stage, ExpertsCut):
            return read_experts(flow, stage, members(module))
        if isinstance(stage, FeedForwardCut):
            return read_feed_forward(flow, stage)
        if isinstance(stage, NormCut):
            return read_norm(flow, stage, norms)
        assert isinstance(stage, ActivationCut)
        return Part(stage, Sort.ACTIVATION, [(stage.source, canonical(stage.source, flow.sizes))])

    return [read(stage) for stage in cuts.stages]
