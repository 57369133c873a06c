"""Small models of other families. Each takes the name of one slip, or of another sound way to write it."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 24, 3


def feed_forward(width):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class Attention(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.rescale = 1.0  # as in diffusers, where it stands between the projection and a gate

    def forward(self, queries, keys=None, values=None, bias=None, turn=lambda x: x, scale=None):
        keys = queries if keys is None else keys
        inputs = zip((self.q, self.k, self.v), (queries, keys, keys if values is None else values), strict=True)
        q, k, v = (project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for project, x in inputs)
        heads = F.scaled_dot_product_attention(turn(q), turn(k), v, bias, scale=scale)
        return self.out(heads.transpose(1, 2).flatten(2)) / self.rescale


class Modulated(nn.Module):
    def __init__(self, slip):
        super().__init__()
        self.slip, self.ada = slip, nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, elementwise_affine=slip == "own gains") for _ in range(3))
        self.attention, self.cross, self.feed = Attention(), Attention(), feed_forward(WIDTH)

    def forward(self, x, c, text, text_mask):
        c = c[:1].expand_as(c) if self.slip == "first row's condition" else c
        shift, scale, gate, late_shift, late_scale, late_gate = self.ada(c)[:, None].chunk(6, -1)
        attended = self.attention(
            self.norms[0](x) * (1 + scale) + shift, scale=1.0 if self.slip == "unscaled" else None
        )
        x = x + gate * attended
        seen = None if text_mask is None or self.slip == "text mask unused" else text_mask[:, None, None]
        x = x + self.cross(x if self.slip == "as in PixArt" else self.norms[1](x), text, bias=seen)
        return x + late_gate * self.feed(self.norms[2](x) * (1 + late_scale) + late_shift)


class Denoiser(nn.Module):
    """A DiT for images of 8 x 12, with a text."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.patches, self.places = slip, nn.Conv2d(2, WIDTH, 2, 2), nn.Parameter(torch.randn(24, WIDTH))
        self.steps, self.labels = nn.Linear(WIDTH, WIDTH), nn.Embedding(5, WIDTH)
        self.layers, self.head = nn.ModuleList(Modulated(slip) for _ in range(2)), nn.Linear(WIDTH, 8)

    def forward(self, image, timestep, y, text, text_mask):
        x = self.patches(image).flatten(2).mT + self.places * (self.slip != "no positions")
        step = self.steps((timestep[:, None] * torch.linspace(0.01, 1, WIDTH)).sin())
        c = self.labels(y) if self.slip == "timestep unused" else step + self.labels(y)
        for layer in self.layers:
            x = layer(x, c, text, text_mask)
        cells = self.head(x).view(len(x), *((6, 4) if self.slip == "sides swapped" else (4, 6)), 2, 2, 2)
        order = (0, 5, 1, 2, 3, 4) if self.slip == "patches in a row" else (0, 5, 1, 3, 2, 4)
        return cells.permute(order).reshape(len(x), 2, 8, 12)

    @staticmethod
    def example():
        mask = torch.tensor([[True] * 4 + [False] * 3])
        return (torch.randn(1, 2, 8, 12), torch.tensor([700]), torch.tensor([3]), torch.randn(1, 7, WIDTH), mask), {}


def offsets(height, width):
    """[query, key]: a number for each offset on that plane."""
    at = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    apart = at[:, None] - at + torch.tensor([height - 1, width - 1])
    return apart[..., 0] * (2 * width - 1) + apart[..., 1]


class Shifted(nn.Module):
    """It takes [batch, height, width, feature]."""

    def __init__(self, width, shift, slip):
        super().__init__()
        self.shift, self.slip, self.table = shift, slip, nn.Parameter(torch.randn(49, HEADS))
        self.norm, self.late_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.feed = Attention(width), feed_forward(width)

    @staticmethod
    def windows(x):
        return x.unflatten(2, (-1, 4)).unflatten(1, (-1, 4)).transpose(2, 3).reshape(-1, 16, x.size(-1))

    def forward(self, x):
        batch, height, width, _ = x.shape
        rows, columns = (torch.arange(side) >= side - self.shift for side in (height, width))
        region = self.windows((2 * rows[:, None] + columns)[None, ..., None])
        apart = (region != region.mT).repeat(batch, 1, 1)[:, None] & (self.slip != "shift unmasked")
        bias = self.table[offsets(4, 4)].permute(2, 0, 1) - 100 * apart
        attended = self.attention(self.windows(self.norm(x).roll((-self.shift,) * 2, (1, 2))), bias=bias)
        attended = attended.view(batch, height // 4, width // 4, 4, 4, -1).transpose(2, 3).reshape(x.shape)
        x = x + (attended if self.slip == "roll not undone" else attended.roll((self.shift,) * 2, (1, 2)))
        return x + self.feed(self.late_norm(x))


class Stages(nn.Module):
    """A Swin Transformer of two widths, for images of 32 x 48."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.patches = slip, nn.Conv2d(3, WIDTH, 2, 2)
        self.first, self.second = (
            nn.Sequential(Shifted(width, 0, slip), Shifted(width, 2, slip)) for width in (WIDTH, 2 * WIDTH)
        )
        self.merge, self.head = nn.Linear(4 * WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, 10)

    def forward(self, image):
        x = self.first(self.patches(image).movedim(1, -1))
        x = self.merge(torch.cat([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], -1))
        later = self.second(x.cumsum(1) if self.slip == "a running sum between" else x)
        return self.head((x if self.slip == "stage dropped" else later).mean((1, 2)))

    @staticmethod
    def example():
        return (torch.randn(1, 3, 16, 32),), {}


class OnAPlane(nn.Module):
    """A layer for a class token and 3 x 4 patches, which knows their places by a bias or by turning."""

    def __init__(self, slip):
        super().__init__()
        self.slip, self.norm, self.late_norm = slip, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention, self.feed = Attention(), feed_forward(WIDTH)
        self.table = nn.Parameter(torch.randn(36, HEADS)) if "bias" in slip else None

    def turn(self, x):
        at = F.pad(torch.cartesian_prod(torch.arange(3), torch.arange(4)), (0, 0, 1, 0))
        angles = (at[..., None] * torch.tensor([1.0, 0.1])).flatten(1)
        if self.slip == "mixed rotary":  # each head turns each pair along both axes
            angles = at.to(x.dtype) @ torch.arange(HEADS * 8.0).cos().view(HEADS, 2, 4)
        first, second = x.chunk(2, -1)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1
        )

    def forward(self, x):
        if self.table is None:
            x = x + self.attention(self.norm(x), turn=self.turn)
        else:
            index = offsets(3, 4) if self.slip == "bias" else offsets(3, 4).flatten().roll(5).view(12, 12)
            x = x + self.attention(self.norm(x), bias=self.table[F.pad(index, (1, 0, 1, 0), value=35)].permute(2, 0, 1))
        return x + self.feed(self.late_norm(x))


class Pool(nn.Module):
    def __init__(self, slip):
        super().__init__()
        self.slip, self.query = slip, nn.Parameter(torch.randn(1, HEADS, 1, WIDTH // HEADS))
        self.k, self.v = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        k, v = (each(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (self.k, self.v))
        k = self.k(x).view(k.shape) if self.slip == "pooled by scrambled keys" else k
        return F.scaled_dot_product_attention(self.query.expand(len(x), -1, -1, -1), k, v).flatten(1)


class Classifier(nn.Module):
    def __init__(self, slip):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, WIDTH, 4, 4), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.layers, self.head = nn.Sequential(OnAPlane(slip), OnAPlane(slip)), nn.Linear(WIDTH, 10)
        self.pool = Pool(slip) if "pooled" in slip else lambda x: x[:, 0]

    def forward(self, image):
        x = torch.cat([self.token.expand(len(image), -1, -1), self.patches(image).flatten(2).mT], 1)
        return self.head(self.pool(self.layers(x)))

    @staticmethod
    def example():
        return (torch.randn(2, 3, 12, 16),), {}


class Asking(nn.Module):
    def __init__(self, slip):
        super().__init__()
        self.slip, self.norms = slip, nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.attention, self.cross, self.feed = Attention(), Attention(), feed_forward(WIDTH)

    def forward(self, x, queries, memory, places):
        x = self.norms[0](x + self.attention(x + queries, x + queries, x))
        attended = self.cross(x + queries, memory + places, memory)
        x = self.norms[1](attended if self.slip == "no residual" else x + attended)
        return self.norms[2](x + self.feed(x))


class Detector(nn.Module):
    """DETR's decoder, which begins at zeros."""

    def __init__(self, slip=None):
        super().__init__()
        self.backbone, self.head = nn.Conv2d(3, WIDTH, 5, 4, 2), nn.Linear(WIDTH, 4)
        self.queries, self.places = nn.Parameter(torch.randn(5, WIDTH)), nn.Parameter(torch.randn(12, WIDTH))
        self.layers = nn.ModuleList(Asking(slip) for _ in range(2))

    def forward(self, image):
        batch = torch.zeros_like(image)
        for row, each in zip(batch, image, strict=True):
            row[:, :12].copy_(each)
        memory, queries = self.backbone(batch).flatten(2).mT, self.queries.repeat(len(image), 1, 1)
        x = torch.zeros_like(queries)
        for layer in self.layers:
            x = layer(x, queries, memory, self.places)
        return self.head(x)

    example = staticmethod(Classifier.example)


class Conformer(nn.Module):
    """One block: attention, a convolution over the positions, and a feed-forward."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.norms = slip, nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.attention, self.feed = Attention(), feed_forward(WIDTH)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)

    def forward(self, x, lengths):
        is_real = torch.arange(x.size(1)) < lengths[:, None]
        x = x + self.attention(self.norms[0](x), bias=is_real[:, None, None])
        normed = self.norms[1](x) if self.slip == "padding convolved" else self.norms[1](x) * is_real[..., None]
        x = x + self.convolution(normed.mT).mT
        return x + self.feed(self.norms[2](x))

    @staticmethod
    def example():
        return (torch.randn(2, 9, WIDTH), torch.tensor([9, 6])), {}
