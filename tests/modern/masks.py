"""Windows and chunks, and their faults."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .base import Attention, distances
from .entry import fault, sound


@sound(sees=lambda i, j, **_: j > i - 5)
class Window(Attention):
    """A query sees five keys, its own included."""

    def prepare(self):
        self.sliding_window = 5

    def reach(self, distance):
        return (distance >= 0) & (distance < self.sliding_window)


@sound(sees=lambda i, j, **_: j >= i - 5)
class WindowInclusive(Window):
    """A query sees five keys before its own."""

    def reach(self, distance):
        return torch.ones_like(distance, dtype=torch.bool).tril().triu(-self.sliding_window)


@sound(sees=lambda i, j, layer, **_: (j > i - 5) | (layer == 1))
class WindowInSomeLayers(Window):
    """Only the first layer has a window."""

    def prepare(self):
        self.sliding_window = None if self.layer else 5

    def reach(self, distance):
        return super().reach(distance) if self.sliding_window else distance >= 0


@sound(sees=lambda i, j, **_: j > i - 40)
class WindowWide(Window):
    """The window of 40 keys is wider than a short input."""

    def prepare(self):
        self.sliding_window = 40


@sound()
class WindowBySdpa(Window):
    """The fused attention makes its own causal mask, but only for inputs that fit in the window."""

    def needs_no_mask(self, length, attention_mask):
        return attention_mask is None and length <= self.sliding_window

    def attend(self, q, k, v, attention_mask):
        seen = None if self.needs_no_mask(q.size(2), attention_mask) else self.seen(q.size(2), attention_mask)
        return F.scaled_dot_product_attention(q, k, v, seen, is_causal=seen is None, enable_gqa=True)


@sound(score=lambda s, **_: 5 * (s / 5).tanh(), tolerance=1e-6)
class WindowAndCapByFlex(Window):
    """`flex_attention` applies a window and a cap. On a CPU it runs only where no gradient is asked for."""

    def attend(self, q, k, v, attention_mask):
        batch, _, length, _ = q.shape
        seen = self.seen(length, attention_mask).expand(batch, 1, length, length)
        blocks = create_block_mask(lambda b, h, i, j: seen[b, 0, i, j], batch, None, length, length, q.device)
        return flex_attention(q, k, v, lambda score, *_: 5 * torch.tanh(score / 5), blocks, enable_gqa=True)


@sound(sees=lambda i, j, start, **_: j >= i - (i - start) % 6)
class Chunks(Attention):
    """A query sees its own chunk of six, and chunks are counted after left padding."""

    def prepare(self):
        self.attention_chunk_size = 6

    def seen(self, length, attention_mask):
        padding = 0 if attention_mask is None else (attention_mask.cumsum(1) == 0).sum(1)[:, None, None]
        chunk = (torch.arange(length) - padding) // self.attention_chunk_size
        return super().seen(length, attention_mask) & (chunk[..., None] == chunk[..., None, :])


@fault("unslothai/unsloth/pull/8253")
class WindowLostWithoutMask(WindowBySdpa):
    """With no padding mask, the fused attention's own causal mask replaces the window."""

    def needs_no_mask(self, length, attention_mask):
        return attention_mask is None


@fault()
class WindowLostWithMask(Window):
    """With a padding mask, the causal mask is built anew, without the window."""

    def seen(self, length, attention_mask):
        distance = distances(length)
        if attention_mask is None:
            return self.reach(distance)
        return (distance > 0) & attention_mask.bool()[:, None, None] | (distance == 0)


@fault()
class WindowWiderOnOnePath(Window):
    """With no padding mask, the window has one key more."""

    def seen(self, length, attention_mask):
        seen = super().seen(length, attention_mask)
        return seen | (distances(length) == self.sliding_window) if attention_mask is None else seen


@fault(length=60)
class WideWindowLostWithoutMask(WindowWide):
    """A window that is wider than a short input holds only where a padding mask is passed."""

    def seen(self, length, attention_mask):
        return distances(length) >= 0 if attention_mask is None else super().seen(length, attention_mask)


@fault()
class WindowOnBothSides(Window):
    """The window replaces the causal mask, and reaches as far into the future."""

    def reach(self, distance):
        return distance.abs() < self.sliding_window


@fault()
class WindowInverted(Window):
    """A query sees itself and what lies beyond the window, and nothing within it."""

    def reach(self, distance):
        return (distance == 0) | (distance >= self.sliding_window)


@fault()
class WindowOnTheFutureSide(Window):
    """The distance has the wrong sign, so the stated window hides only keys that were hidden already."""

    def reach(self, distance):
        return (distance >= 0) & (-distance < self.sliding_window)


@fault()
class WindowReplacesPadding(Window):
    """The window's mask takes the place of the padding mask."""

    def seen(self, length, attention_mask):
        return self.reach(distances(length))


@fault()
class ChunksNotCausal(Chunks):
    """A query sees the whole of its chunk, later keys included."""

    def reach(self, distance):
        return torch.ones_like(distance, dtype=torch.bool)
