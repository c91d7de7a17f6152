"""The protocols: which judgments count as positives, and which scores are reported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

from nearkin.core import Doubles
from nearkin.errors import InputError
from nearkin.evaluation import metrics

# Plain aliases, so that the HTTP schema lists their values in place.
ProtocolName = Literal[
    "revisited",
    "classic",
    "landmarks",
    "reid",
    "market",
    "single_shot",
    "labels",
    "places",
    "copy_detection",
    "trec",
    "knn",
    "open_set",
]
CurveKind = Literal["cmc", "precision_recall", "open_set"]
type ScoreFunction = Callable[[metrics.RankedPositives], Doubles]

# The grade of a judged item. TREC relevance uses the whole range, and `knn` uses the true rank from 1.
JUNK, EASY, HARD, MAX_GRADE = 0, 1, 2, 0xFFFF

KNN_DEPTH = 100
MICRO_AP = "micro_ap"
FALSE_ALARM_RATES = {"found@1%": 0.01, "found@10%": 0.1}
FALSE_ALARM_CURVE = [
    *(step / scale for scale in (10_000, 1_000, 100) for step in (10, 15, 20, 30, 50, 70)),
    1.0,
]


@dataclass(frozen=True)
class ReportSubset:
    """One row of a report. The grades in its range are positives, and other judged items are ignored."""

    name: str
    min_grade: int = EASY
    max_grade: int = MAX_GRADE
    selects_queries: bool = False
    """Whether only the queries that the ground truth assigns to `name` take part."""


@dataclass(frozen=True)
class EvaluationProtocol:
    """The rules of a benchmark: its scores, their subsets, and what its ground truth must hold."""

    name: ProtocolName
    ap_formula: str
    scores: Mapping[str, ScoreFunction | None]
    """The first is the main score. One that does not follow from a query's own ranks has no function."""
    subsets: tuple[ReportSubset, ...] = (ReportSubset("all"),)
    main_subset: str = "all"
    curve: CurveKind = "precision_recall"
    required_grades: str | None = None
    """The special grades that it needs, for an error message. Other protocols read them all as EASY."""
    needs_labels: bool = False
    has_identities: bool = False
    """Whether labels name individuals, so that −1 is no label."""
    uses_cameras: bool = False
    """Whether positives from the query's own camera are ignored."""
    prefers_names: bool = False
    """Whether file names have precedence over a label that is not stated as an identity."""
    draw_count: int = 0
    """If positive, the scores are means over this many random galleries of one item for each identity."""
    queries_are_images: bool = False
    """Whether each query needs a vector, and its own image is ignored even in a ranking made elsewhere."""
    scores_empty_queries: bool = False
    """Whether a ranked query without positives scores 0. Otherwise it is left out of the means."""
    skips_unranked_queries: bool = False
    """Whether a query without a ranking is left out of the means. Otherwise it scores 0."""

    @property
    def main_score(self) -> str:
        """The name of the score by which changes and tuning are judged."""
        return next(iter(self.scores))

    @property
    def is_open_set(self) -> bool:
        """Whether queries are identified or rejected, and not ranked."""
        return self.curve == "open_set"

    def select_main_score(self) -> Self:
        """Return this protocol with only its main score and its main subset."""
        subsets = tuple(subset for subset in self.subsets if subset.name == self.main_subset)
        return replace(self, scores={self.main_score: self.scores[self.main_score]}, subsets=subsets)


def _create_scores(name: str, function: Callable[..., Doubles], *depths: int) -> dict[str, ScoreFunction]:
    return {f"{name}@{k}": partial(function, k=k) for k in depths}


_PLAIN_AP = "plain: the sum of the precisions at the positives, over the number of positives"
_TRAPEZOID_AP = (
    "trapezoid: the sum of the mean precisions before and at the positives, over the number of positives"
)
_REID = EvaluationProtocol(
    "reid",
    _PLAIN_AP,
    {
        "map": metrics.compute_average_precision,
        "map_trapezoid": metrics.compute_trapezoid_average_precision,
        **_create_scores("rank", metrics.compute_hit_rate_at, 1, 5, 10),
        "minp": metrics.compute_inverse_negative_penalty,
    },
    curve="cmc",
    needs_labels=True,
    has_identities=True,
    uses_cameras=True,
)
_PROTOCOLS = (
    EvaluationProtocol(
        "revisited",
        _TRAPEZOID_AP,
        {
            "map": metrics.compute_trapezoid_average_precision,
            **_create_scores("mp", metrics.compute_capped_precision_at, 1, 5, 10),
        },
        (
            ReportSubset("easy", EASY, EASY),
            ReportSubset("medium", EASY, HARD),
            ReportSubset("hard", HARD, HARD),
        ),
        main_subset="medium",
        required_grades="easy and hard lists",
        queries_are_images=True,
    ),
    EvaluationProtocol(
        "classic",
        _TRAPEZOID_AP,
        {"map": metrics.compute_trapezoid_average_precision},
        queries_are_images=True,
    ),
    EvaluationProtocol(
        "landmarks",
        "cut at 100: the sum of the precisions at the positives in the first 100, over min(positives, 100)",
        _create_scores("map", metrics.compute_average_precision_at, 100),
        (ReportSubset("all"), *(ReportSubset(name, selects_queries=True) for name in ("public", "private"))),
    ),
    _REID,
    replace(_REID, name="market", prefers_names=True),
    replace(_REID, name="single_shot", uses_cameras=False, draw_count=10),
    EvaluationProtocol(
        "labels",
        _PLAIN_AP,
        {
            "map": metrics.compute_average_precision,
            "map@r": metrics.compute_average_precision_at_r,
            "r_precision": metrics.compute_r_precision,
            **_create_scores("recall", metrics.compute_hit_rate_at, 1, 5, 10),
        },
        needs_labels=True,
    ),
    EvaluationProtocol(
        "places",
        _PLAIN_AP,
        {
            **_create_scores("recall", metrics.compute_hit_rate_at, 1, 5, 10, 20),
            "map": metrics.compute_average_precision,
        },
        scores_empty_queries=True,
    ),
    EvaluationProtocol(
        "copy_detection",
        _PLAIN_AP,
        {
            MICRO_AP: None,
            "map": metrics.compute_average_precision,
            **_create_scores("recall", metrics.compute_hit_rate_at, 1, 10),
        },
    ),
    EvaluationProtocol(
        "trec",
        _PLAIN_AP,
        {
            "map": metrics.compute_average_precision,
            "mrr": metrics.compute_reciprocal_rank,
            **_create_scores("p", metrics.compute_precision_at, 10),
            **_create_scores("ndcg", metrics.compute_ndcg_at, 10),
        },
        scores_empty_queries=True,
        skips_unranked_queries=True,
    ),
    EvaluationProtocol(
        "knn",
        "none: recall at k is the fraction of the true k nearest among the first k",
        _create_scores("knn_recall", metrics.compute_neighbour_recall_at, 10, 1, KNN_DEPTH),
        required_grades="a matrix of each query's nearest rows",
    ),
    EvaluationProtocol(
        "open_set",
        "none: identities are scored, and not ranked items",
        dict.fromkeys([*FALSE_ALARM_RATES, "rank@1"]),
        curve="open_set",
        needs_labels=True,
        has_identities=True,
    ),
)
PROTOCOLS: dict[str, EvaluationProtocol] = {protocol.name: protocol for protocol in _PROTOCOLS}


def get_protocol(name: object) -> EvaluationProtocol:
    """Return the protocol called `name`, in any letter case."""
    if not isinstance(name, str) or name.lower() not in PROTOCOLS:
        raise InputError(f"protocol is {name!r:.80}; choose one of {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name.lower()]
