"""A sound training loop with one switch for each seeded fault, and for each choice that only looks like one."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

WORDS, WIDTH, LENGTH, PAD, END, WINDOW = 23, 16, 16, 0, 1, 2


class Adapter(nn.Module):
    def __init__(self, is_stuck):
        super().__init__()
        self.down = nn.Parameter(torch.randn(WIDTH, 2) * (not is_stuck))
        self.up = nn.Parameter(torch.zeros(2, WIDTH))

    def forward(self, x):
        return x + x @ self.down @ self.up


class Model(nn.Module):
    def __init__(self, switches=()):
        super().__init__()
        self.switches = switches
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first="rows mix" not in switches)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))
        self.adapter = Adapter("stuck adapter" in switches)
        self.ln_f, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, ids, blocked=None, positions=None):
        x = self.words(ids) + self.places(torch.arange(ids.size(1)) if positions is None else positions)
        for layer in self.layers:
            if "late binding" in self.switches:
                x = checkpoint(lambda x: layer(x, blocked), x, use_reentrant=False)  # noqa: B023
            elif "checkpoints" in self.switches:
                x = checkpoint(layer, x, blocked, use_reentrant=False)
            else:
                x = layer(x, blocked, ids == PAD if {"masked words", "autoencoder"} & {*self.switches} else None)
        return self.head(self.ln_f(self.adapter(x)) * (30 if "large logits" in self.switches else 1))


def rows(on):
    """Sentences of unequal lengths. A batch of short ones follows each batch of long ones."""
    generator = torch.Generator().manual_seed(0)
    for number in range(160):
        length = int(torch.randint(3, 9, (), generator=generator)) + 6 * (number // 4 % 2 == 0)
        words = torch.randint(3, WORDS, (length,), generator=generator)
        yield F.pad(words, (0, 1), value=PAD if on("end is padding") else END)


def padded(sentences):
    return nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=PAD)


def blocked_pairs(ids, on):
    back = torch.arange(ids.size(1))[:, None] - torch.arange(ids.size(1))
    if on("packed"):
        return (back < 0) | (back > torch.arange(ids.size(1))[:, None] % 3)
    return None if on("no mask", "rows mix", "masked words", "autoencoder") else back < 0


def summed_loss(model, batch, on):
    """With the number of its targets."""
    inputs, targets = (batch, F.pad(batch[:, 1:], (0, 1))) if on("end is padding") else (batch[:, :-1], batch[:, 1:])
    if on("unshifted", "autoencoder"):
        targets = inputs
    elif on("shifted twice"):
        inputs, targets = batch[:, :-2], batch[:, 2:]
    elif on("masked words"):
        is_hidden = torch.arange(inputs.size(1)) % 2 == 0
        inputs, targets = inputs.masked_fill(is_hidden & (inputs != PAD), 2), inputs.masked_fill(~is_hidden, PAD)
    positions = torch.arange(inputs.size(1)).expand_as(inputs) % 3 if on("packed", "packed without a mask") else None
    logits = model(inputs, blocked_pairs(inputs, on), positions)
    logits = logits.softmax(-1) if on("softmax") else logits
    scores = logits.reshape(len(logits), WORDS, -1) if on("reshaped") else logits.transpose(1, 2)
    ignored = -100 if on("padding counted") else PAD
    loss = F.cross_entropy(scores, targets, ignore_index=ignored, reduction="sum")
    if on("auxiliary term", "detached term"):
        extra = logits.logsumexp(-1).square().sum() / 10
        loss = loss + (extra.detach() if on("detached term") else extra)
    return loss, int((targets != ignored).sum())


def optimizers_for(model, on):
    named = dict((copy.deepcopy(model) if on("stale optimizer") else model).named_parameters())
    if on("frozen part"):
        model.words.requires_grad_(False)
    if on("head left out"):
        named = {name: each for name, each in named.items() if not name.startswith("head")}
    spared = {name for name, each in named.items() if ("norm" in name if on("decay by name") else each.ndim < 2)}
    groups = [
        {"params": [each for name, each in named.items() if name not in spared]},
        {"params": [named[name] for name in sorted(spared)], "weight_decay": 0.0},
    ]
    if on("decay swapped"):
        groups[0]["weight_decay"], groups[1]["weight_decay"] = 0.0, 0.1
    rate = 1e-5 if on("bfloat16 weights") else 1e-3
    together = [[group] for group in groups] if on("two optimizers") else [groups]
    return [torch.optim.AdamW(each, rate, fused=on("fused")) for each in together]


def validate(model, window, average, scheduler, on):
    live = copy.deepcopy(model.state_dict())
    model.train(on("validates with dropout"))
    if on("average validated", "average kept"):
        model.load_state_dict(average)
    with torch.no_grad():
        for batch in window:
            if on("softmax in validation"):
                F.cross_entropy(model(batch).softmax(-1).flatten(0, 1), batch.flatten())
            else:
                summed_loss(model, batch, on)
            if on("schedule in validation"):
                scheduler.step()
    if on("average validated"):
        model.load_state_dict(live)
    model.train(not on("left in eval", "left in eval for a while"))


class Stopper:
    def __init__(self, model, is_aliased):
        self.model, self.best_loss = model, 0
        self.state = model.state_dict() if is_aliased else copy.deepcopy(model.state_dict())

    def restore(self):
        self.model.load_state_dict(self.state)


def train(*switches, steps=6):
    def on(*names):
        return any(name in switches for name in names)

    torch.manual_seed(0)
    model = Model(switches).to(torch.bfloat16 if on("bfloat16 weights") else torch.float32)
    optimizers, scaler = optimizers_for(model, on), torch.GradScaler("cpu", 64.0, enabled=on("scaler", "clips scaled"))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda n: min(n, 1) if on("rate 0 first") else 0.99**n)
    loader = DataLoader(list(rows(on)), 4, collate_fn=padded, num_workers=int(on("workers")))
    batches, called = iter(loader), torch.compile(model, backend="eager") if on("compiled") else model
    ema = model.state_dict() if on("aliased average") else copy.deepcopy(model.state_dict())
    stopper = Stopper(model, on("aliased best"))
    for step in range(steps):
        window = list(itertools.islice(iter(loader) if on("same batch") else batches, WINDOW))
        total = sum(int((each[:, 1:] != PAD).sum()) for each in window)
        if step == 4 and on("left in eval for a while"):
            model.train()
        if not on("never cleared"):
            model.zero_grad()
        for batch in window:
            if on("cleared early"):
                model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=on("autocast")):
                loss, count = summed_loss(called, batch, on)
            divisor = count * WINDOW if on("mean of means") else total * WINDOW if on("divided twice") else total
            scaler.scale(loss / (1 if on("summed loss") else divisor)).backward()
            if on("clips often") and batch is not window[-1]:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if on("schedule by micro-batch"):
                scheduler.step()
        for optimizer in optimizers:
            if not on("clips scaled"):
                scaler.unscale_(optimizer)
        if not on("clips late"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        if on("constrained weights"):
            for each in model.parameters():
                each.data.clamp_(-0.1, 0.1)
        if on("clips late"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if not on("schedule by micro-batch", "schedule by epoch"):
            scheduler.step()
        if step == 1:
            validate(model, window, ema, scheduler, on)
    return model, ema, stopper
