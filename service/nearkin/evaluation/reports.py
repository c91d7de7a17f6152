"""The results of evaluations, comparisons and tuning, in Python and as JSON. Scores are fractions."""

from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, Field

from nearkin.core import Metric
from nearkin.evaluation.protocols import CurveKind, ProtocolName

Fraction = float | None

# Dictionaries, because names such as `mp@1` and `lambda` cannot be attributes.
Scores = TypedDict(
    "Scores",
    {
        "map": Annotated[
            Fraction, Field(description="Mean average precision, by the report's `ap_formula`.")
        ],
        "map_trapezoid": Annotated[
            Fraction, Field(description="mAP by trapezoids, as Market-1501's own script.")
        ],
        "map@100": Annotated[Fraction, Field(description="mAP over the first 100 hits.")],
        "map@r": Annotated[Fraction, Field(description="mAP over as many hits as there are positives.")],
        "r_precision": Annotated[
            Fraction, Field(description="Precision over as many hits as there are positives.")
        ],
        "found@1%": Annotated[
            Fraction,
            Field(description="The fraction of known queries identified correctly, at 1% false alarms."),
        ],
        "found@10%": Fraction,
        "mp@1": Fraction,
        "mp@5": Fraction,
        "mp@10": Annotated[
            Fraction, Field(description="Precision at 10, or at the last positive if that is sooner.")
        ],
        "rank@1": Fraction,
        "rank@5": Fraction,
        "rank@10": Annotated[
            Fraction, Field(description="The fraction of queries with a positive in the first 10.")
        ],
        "recall@1": Fraction,
        "recall@5": Fraction,
        "recall@10": Annotated[
            Fraction, Field(description="The fraction of queries with a positive in the first 10.")
        ],
        "recall@20": Fraction,
        "micro_ap": Annotated[
            Fraction,
            Field(description="Average precision of one ranking of all queries' pairs, by distance."),
        ],
        "minp": Annotated[
            Fraction, Field(description="The number of positives over the rank of the last one.")
        ],
        "mrr": Annotated[Fraction, Field(description="Mean reciprocal rank of the first positive.")],
        "p@10": Annotated[Fraction, Field(description="Precision at 10.")],
        "ndcg@10": Annotated[Fraction, Field(description="Normalised discounted cumulative gain at 10.")],
        "knn_recall@1": Fraction,
        "knn_recall@10": Annotated[
            Fraction, Field(description="The fraction of the true 10 nearest among the first 10.")
        ],
        "knn_recall@100": Fraction,
        "queries": Annotated[int, Field(description="Queries in the mean. With none, the scores are null.")],
    },
    total=False,
)

RerankSettings = dict[str, Any]
"""A method's name, and every setting that it used."""


class EvaluatedGallery(BaseModel):
    """The gallery that was ranked."""

    version: str
    size: int
    served_recall: float = Field(
        description="How much of the exact top 10 a served search finds. Scores use exact distances."
    )
    defaults: RerankSettings
    reason: str = Field(description="Why those are its defaults.")
    fitted_on: str | None = Field(None, description="What its whitening was learned from, if it has one.")


class Files(BaseModel):
    """The names of the files that were read, without their directories. Null for what was not a file."""

    gallery: str | None = None
    truth: str | None = None
    queries: str | None = None
    query_ids: str | None = None
    ranking: str | None = None


class Change(BaseModel):
    """Re-ranked minus baseline, in the protocol's main score."""

    score: str
    difference: float
    low: float = Field(description="The lower end of a 95% paired bootstrap interval.")
    high: float = Field(description="Its upper end.")
    gained: int
    lost: int
    unchanged: int
    skipped: int = Field(description="Queries without positives.")


class Curves(BaseModel):
    """For each subset, the mean curve's value at each `x`."""

    kind: CurveKind
    x: list[float] = Field(
        description="Ranks for `cmc`, recalls for `precision_recall`, false-alarm rates for `open_set`."
    )
    baseline: dict[str, list[float]]
    reranked: dict[str, list[float]] | None


class QueryScores(BaseModel):
    """One query's scores in each subset where it has positives."""

    name: str
    position: int | None = Field(
        description="From 0, among the queries or lists given, or the gallery's rows. Null if unranked."
    )
    baseline: dict[str, Scores]
    reranked: dict[str, Scores] | None


class MarkedHit(BaseModel):
    """A hit, and how the ground truth judges it."""

    id: str
    mark: Literal["right", "wrong", "ignored"]


class QueryExample(BaseModel):
    """A query's main score and first hits, before and after re-ranking."""

    name: str
    id: str | None = Field(description="Where the query is an item of the gallery.")
    position: int
    baseline: float
    reranked: float
    baseline_hits: list[MarkedHit]
    reranked_hits: list[MarkedHit]


class Examples(BaseModel):
    """The queries that re-ranking changed most."""

    subset: str
    score: str
    gained: list[QueryExample]
    lost: list[QueryExample]


class ServedRate(BaseModel):
    """What the threshold that /identify takes from the gallery gave on these queries."""

    asked: float = Field(description="The false-alarm rate that was requested.")
    false_alarms: float = Field(description="The fraction of impostors that were accepted.")
    found: float = Field(description="The fraction of known queries that were identified correctly.")


class OpenSet(BaseModel):
    """The enrolled identities and the queries, under the protocol `open_set`."""

    identities: int = Field(description="In the gallery.")
    known: int = Field(description="Queries whose identity is in the gallery.")
    strangers: int = Field(description="Impostors: queries whose identity is not in the gallery.")
    supported_rate: float = Field(description="The lowest false-alarm rate that this gallery can measure.")
    served: list[ServedRate]


class Report(BaseModel):
    """Scores by subset, without and with re-ranking. Protocols without subsets have the one key `all`."""

    protocol: ProtocolName
    metric: Metric | None = Field(description="The gallery's. Null for a ranking made elsewhere.")
    ap_formula: str
    rerank: RerankSettings
    baseline: dict[str, Scores]
    reranked: dict[str, Scores] | None = Field(
        description="Null for the method `none` and for a given ranking."
    )
    change: dict[str, Change] | None
    skipped: dict[str, int] = Field(description="Queries without positives, which are not in the means.")
    missing_positives: int = Field(
        description="Positives that the gallery lacks. They count in the divisors."
    )
    gallery: EvaluatedGallery | None
    cameras: bool = Field(default=False, description="Whether re-ranking was given the queries' cameras.")
    files: Files = Files()
    labels_from: str | None = Field(
        default=None,
        description="The column or field that gave the labels, or `names` or `directories`. Null for lists.",
    )
    notes: list[str] = Field(description="Remarks that affect how to read the scores.")
    curves: Curves
    open_set: OpenSet | None = None
    per_query: list[QueryScores] | None = Field(default=None, description="Only on request.")
    examples: Examples | None = Field(default=None, description="With `per_query` and re-ranking.")


class Trial(BaseModel):
    """One point of the grid."""

    rerank: RerankSettings
    score: float = Field(description="Over all queries.")
    folds: list[float] = Field(description="Over the queries of each fold.")


class Fold(BaseModel):
    """One half of the queries, scored with the settings that won on the other."""

    queries: int
    rerank: RerankSettings
    baseline: float
    score: float


class Tuning(BaseModel):
    """A search for the best re-ranking settings. `held_out` is what to expect from them on new queries."""

    protocol: ProtocolName
    metric: Metric
    subset: str
    score: str = Field(description="The name of the score that was tuned.")
    queries: int
    baseline: float = Field(description="Without re-ranking.")
    held_out: float = Field(description="Over all queries, each scored with settings chosen without it.")
    change: Change = Field(description="`held_out` minus `baseline`.")
    best: Trial = Field(description="The winner on all queries. Its own score is optimistic.")
    default: Trial = Field(
        description="The gallery's defaults before this run, under any settings held fixed."
    )
    split: Literal["identity", "label", "landmark", "query"] = Field(description="What no two folds share.")
    folds: list[Fold]
    grid: list[Trial] = Field(description="Best first.")
    applied: bool = Field(description="Whether the winner is now the gallery's default.")
    gallery: EvaluatedGallery
    files: Files = Files()
    notes: list[str]


class ComparedRow(BaseModel):
    """One feature file under one method, or one ranking."""

    name: str
    files: Files
    metric: Metric | None
    rerank: RerankSettings | None = Field(description="Null for a ranking made elsewhere.")
    scores: dict[str, Scores]
    change: dict[str, Change] | None = Field(description="This row minus the first. Null for the first.")


class Comparison(BaseModel):
    """Several feature files, methods or rankings, scored on the same queries."""

    protocol: ProtocolName
    ap_formula: str
    score: str = Field(description="The main score, which the changes are in.")
    rows: list[ComparedRow]
    notes: list[str]
