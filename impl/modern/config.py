"""The sizes and constants of a decoder."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Config:
    vocab_size: int
    width: int
    depth: int
    heads: int
    key_heads: int  # each serves heads / key_heads neighbouring query heads
    head_width: int
    hidden: int  # the width inside a feed-forward
    window: int | None = None  # how many keys a query sees, its own included
    rotary_base: float = 10_000.0
    norm_eps: float = 1e-5
    tied: bool = False  # whether the head shares the embedding's weight

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "tied" and value is not None and not value > 0:
                raise ValueError(f"{name} is {value}, expected a positive number")
        if self.heads % self.key_heads:
            raise ValueError(f"key_heads is {self.key_heads}, expected a divisor of heads={self.heads}")
        if self.head_width % 2:
            raise ValueError(f"head_width is {self.head_width}, expected an even number, as features turn in pairs")
