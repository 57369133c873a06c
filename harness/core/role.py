"""A role says what a stage does in its module. It spells itself as stored baselines do: `decoder.1.cross_norm`."""


class Role(str):
    side: str  # "encoder" or "decoder"; empty for an attention on its own
    layer: int | None
    part: str  # "self", "cross" or "ff", one of their norms, or the stack's "input_norm" or "final_norm"

    def __new__(cls, side: str, layer: int | None, part: str) -> "Role":
        role = super().__new__(cls, ".".join(str(each) for each in (side, layer, part) if each not in ("", None)))
        role.side, role.layer, role.part = side, layer, part
        return role

    def __getnewargs__(self) -> tuple[str, int | None, str]:  # type: ignore[override]
        return self.side, self.layer, self.part

    def beside(self, suffix: str) -> "Role":
        """The role of a norm that belongs to this sublayer."""
        return Role(self.side, self.layer, f"{self.part}_{suffix}")
