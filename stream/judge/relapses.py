"""Keeps one incident open for a fault that comes back again and again, so that it does not page each time."""

import msgspec

from laterank.stream.judge import constants


class Relapses(msgspec.Struct):
    """Of one GPU."""

    # When its latest fault was last seen.
    ended_us: int = 0
    # For how long it was good before each of its last two incidents, if they came soon after another.
    lulls_us: list[int] = []

    def begin(self, onset_us: int) -> None:
        lull_us = onset_us - self.ended_us
        is_relapse = self.ended_us > 0 and lull_us <= constants.LONGEST_LULL_US
        self.lulls_us = [*self.lulls_us[-1:], lull_us] if is_relapse else []

    def patience_us(self, least_us: float) -> float:
        """How long it must be good until its incident is resolved. One relapse is no habit yet."""
        if len(self.lulls_us) < 2:
            return least_us
        return max(least_us, constants.LULL_MARGIN * max(self.lulls_us))
