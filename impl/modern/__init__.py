"""One decoder of today, in the style of Llama: RMSNorm, rotary positions, grouped keys, SwiGLU and a window."""

from ..cache import Cache
from .attention import Attention, rotate
from .config import Config
from .experts import Mixture
from .model import Decoder, Layer, Output, RMSNorm, SwiGLU

__all__ = ["Attention", "Cache", "Config", "Decoder", "Layer", "Mixture", "Output", "RMSNorm", "SwiGLU", "rotate"]
