"""Measure: how many of an attempt's records the plugin has lately lost."""

import msgspec

from laterank.stream.columns import Columns
from laterank.stream.judge import constants
from laterank.stream.judge.layout import Layout


class Losses(msgspec.Struct):
    # Recent counts of records in synchronous collectives: all, and those whose collective was whole.
    recorded: float = 0
    whole: float = 0
    # The same for Sends and Recvs: those recorded, and those that their sequence numbers show.
    lanes_seen: float = 0
    lanes_expected: float = 0
    # GPUs without any of them, beside others that use them in every step, have lost them all.
    sending_share: float = 1

    def observe(self, layout: Layout, rows: Columns) -> None:
        facts, series, kept = layout.of_series, rows["series"], 1 - constants.COUNT_FADING
        matchable, p2p = facts["synchronous"][series] & (facts["nranks"][series] > 1), facts["p2p"][series]
        self.recorded = self.recorded * kept + int(rows["ops"] @ matchable)
        self.whole = self.whole * kept + int(rows["complete"].sum())
        self.lanes_seen = self.lanes_seen * kept + int(rows["ops"] @ p2p)
        self.lanes_expected = self.lanes_expected * kept + int(rows["expected"] @ p2p)
        self.sending_share = float(layout.sends.mean()) or 1

    def fewer_whole_than(self, share: float) -> bool:
        """Whether less than this share of the collectives have the records of all their ranks."""
        return self.whole < share * self.recorded

    def of_collectives(self) -> bool:
        return self.fewer_whole_than(constants.WHOLE_WITH_LITTLE_LOSS)

    def of_lanes(self) -> bool:
        return self.lanes_seen * self.sending_share < constants.WHOLE_WITH_LITTLE_LOSS * self.lanes_expected

    def are_many(self) -> bool:
        """Whether so many records are lost that own time rests on guesses."""
        return self.of_collectives() or self.of_lanes()
