"""Faults in the positional encoding."""

from dataclasses import replace

import torch
from torch import nn

from catalogue.base import Positions
from catalogue.entry import SHAPE, fault


@fault("positions.follow-the-word")
class PositionsByBatchRow(Positions):
    """The table is indexed by the row of the batch, not by the place in the sentence (E1)."""

    def rows(self, x):
        return self.pe[: len(x)]


@fault("positions.follow-the-word")
class FirstPositionEverywhere(Positions):
    """Every word gets the table's first row."""

    def rows(self, x):
        return self.pe[0]


@fault("positions.carry-distance")
class ChannelIndexForPairIndex(Positions):
    """The exponent is 2 * channel / width, where the formula counts pairs of channels."""

    def exponent(self, channel, width):
        return 2 * channel / width


@fault("golden.same-table")
class ExponentDoubled(Positions):
    """The index already steps by two, and is doubled again."""

    def exponent(self, channel, width):
        return 2 * super().exponent(channel, width)


@fault("positions.formula")
class ExponentFloorDivided(Positions):
    """The exponent is an integer division, so every channel has the same frequency."""

    def exponent(self, channel, width):
        return 2 * (channel // 2) // width


@fault("positions.carry-distance")
class SineAndCosineOnDifferentFrequencies(Positions):
    """Each cosine takes its own channel's frequency instead of its sine's."""

    def exponent(self, channel, width):
        return channel / width


@fault("names.the-table-is-exact-at-any-width")
class WrongBase(Positions):
    """The base is 1000, not 10000."""

    base = 1000


@fault("positions.formula")
class BaseAndExponentExchanged(Positions):
    """The frequency is exponent^10000, which is zero in every channel."""

    def angle(self, position, exponent):
        return position * torch.pow(exponent, self.base)


@fault("positions.formula")
class FrequencyInverted(Positions):
    """The position is multiplied by base^exponent, as when a minus sign is lost in the exp-log form."""

    def angle(self, position, exponent):
        return position * self.base**exponent


@fault("positions.carry-distance")
class SineOnEveryChannel(Positions):
    """The odd channels take the sine too."""

    waves = torch.sin, torch.sin


@fault("positions.formula", "contract")
class CosineBeforeSine(Positions):
    """The even channels take the cosine and the odd ones the sine."""

    waves = torch.cos, torch.sin


@fault("positions.formula", "contract")
class SinesAndCosinesInHalves(Positions):
    """All sines come first, then all cosines."""

    def table(self, angle):
        return torch.cat([angle[:, 0::2].sin(), angle[:, 1::2].cos()], 1)


@fault("positions.formula", "contract")
class PositionsStartAtOne(Positions):
    """The first word has position 1."""

    def angle(self, position, exponent):
        return super().angle(position + 1, exponent)


@fault("shape.output-is-shaped-like-the-query", "contract", shape=replace(SHAPE, heads=1, head_width=9))
class OddWidthCrashes(Positions):
    """The table holds whole sine and cosine pairs only, so an odd width crashes (E8)."""

    def rows(self, x):
        return super().rows(x)[:, : x.size(2) // 2 * 2]


@fault("names.the-table-is-a-buffer", "contract")
class TableTrainable(Positions):
    """The table is a parameter, so training changes it."""

    def keep(self, table):
        del self.pe
        self.pe = nn.Parameter(table)


@fault("names.the-table-is-a-buffer", "contract")
class TableLeftBehind(Positions):
    """The table is a plain attribute, which `to()` does not move."""

    def keep(self, table):
        del self.pe
        self.pe = table


@fault("positions.follow-the-word")
class PositionsNeverAdded(Positions):
    """The sum is computed and thrown away."""

    def add(self, x, rows):
        x.add(rows)
        return x


@fault("positions.formula")
class PositionsAddedTwice(Positions):
    """The table is added twice."""

    def add(self, x, rows):
        return x + rows + rows


@fault("names.blocks-compose-freely")
class PositionsOverwriteTheInput(Positions):
    """`=` stands for `+=`, so the words are lost."""

    def add(self, x, rows):
        return x.clone().copy_(rows)


@fault("positions.are-added-to-the-input")
class PositionsMultiplied(Positions):
    """The input is multiplied by the table."""

    def add(self, x, rows):
        return x * rows


@fault("positions.are-added-to-the-input", "contract")
class InputScaledBeforePositions(Positions):
    """The input is multiplied by the root of its width first."""

    def add(self, x, rows):
        return x * x.size(2) ** 0.5 + rows


@fault("call.inputs-are-left-alone")
class PositionsAddedInPlace(Positions):
    """`x += table` writes into the caller's tensor."""

    def add(self, x, rows):
        x += rows
        return x
