"""The result of a re-ranking method: a few rows with a distance of its own, and a rule for all other rows.

`selection.py` takes the best k hits from that result, and `rank_counts.py` the ranks of given rows. This
module loads without numba, because request models import it.
"""

from typing import TYPE_CHECKING, NamedTuple

from nearkin.core import Doubles, Offsets

if TYPE_CHECKING:
    from nearkin.compute.ragged import Entries


class Blend(NamedTuple):
    """The coefficients that combine a method's score and the scaled distance d̂ into the final distance.

    A scored row is at `score_weight` × score + `distance_weight` × d̂. Any other row is at
    `unscored_offset` × the query's ceiling + `unscored_distance_weight` × d̂, which must be no smaller.
    """

    score_weight: float
    distance_weight: float
    unscored_offset: float
    unscored_distance_weight: float


class ScoredRows(NamedTuple):
    """The rows that a method scored. Query i has the (row, score) `entries[offsets[i]:offsets[i + 1]]`."""

    offsets: Offsets
    entries: Entries
    scales: Doubles
    """For each query, the divisor that turns a distance d into d̂."""
    ceilings: Doubles
    """For each query, the score of the rows that are not in `entries`."""
