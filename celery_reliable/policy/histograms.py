"""Durations counted in bins, which can be added up where medians cannot."""

import math
from collections.abc import Mapping

#: Seconds. Anything shorter counts as this.
SHORTEST = 0.0005
#: The bin of a duration is the floor of this times its natural logarithm, so eight to a doubling.
SCALE = 8 / math.log(2)


def quantile(bins: Mapping[int, int], share: float) -> float | None:
    """The duration that `share` of those counted do not exceed, to within 5%."""
    wanted, seen = share * sum(bins.values()), 0
    for index in sorted(bins):
        seen += bins[index]
        if seen >= wanted:
            return math.exp((index + 0.5) / SCALE)
    return None
