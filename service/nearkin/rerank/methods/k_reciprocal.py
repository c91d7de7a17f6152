"""The settings that the k-reciprocal methods share."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field

from nearkin import limits
from nearkin.rerank.method import Method, Neighbours, PoolSize, Settings
from nearkin.rerank.methods.alpha_qe import Alpha, AlphaQE
from nearkin.rerank.methods.superglobal import Beta, SuperGlobal
from nearkin.rerank.scores import Blend

if TYPE_CHECKING:
    from nearkin.rerank.queries import QueryBatch

SIZE_GRID = (
    *((2, 1), (3, 1), (3, 2), (5, 2), (5, 3), (8, 2), (8, 4), (12, 3), (12, 6), (16, 4), (16, 8)),
    *((20, 4), (20, 6), (26, 6), (26, 10), (32, 8), (40, 6), (40, 14), (56, 12), (80, 16), (112, 20)),
)
"""The k1 and k2 that `tune` tries, from pairs of images to large categories."""
SMALL_SIZE_GRID = ((6, 2), (20, 6))
LAMBDA_GRID = (0.05, 0.15, 0.3, 0.6)
SMALL_LAMBDA_GRID = (0.05, 0.3)

_EXPANSIONS: dict[str, type[AlphaQE | SuperGlobal]] = {"alpha_qe": AlphaQE, "superglobal": SuperGlobal}
EXPANSION_SETTINGS = {"expand", *AlphaQE.model_fields, *SuperGlobal.model_fields}


class KReciprocal(Method):
    """The paper's three settings, and its final distance."""

    k1: Annotated[int, Field(ge=1, le=limits.K1, description="Size of the reciprocal neighbourhoods.")] = 20
    k2: Annotated[int, Field(ge=1, le=limits.K1, description="Neighbours whose encodings are averaged.")] = 6
    lambda_: Annotated[
        float, Field(ge=0, le=1, alias="lambda", title="λ", description="Weight of the original distance.")
    ] = 0.3

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Create the method, with k2 at most k1."""
        return cls.model_validate({**settings, "k2": min(settings["k1"], settings["k2"])})

    def get_blend(self) -> Blend:
        """Blend J and d̂ by λ (Eq. 12). A row that shares no neighbour with the query has J = 1."""
        return Blend(1 - self.lambda_, self.lambda_, 1 - self.lambda_, self.lambda_)

    def get_scoring_key(self) -> Self:
        """Reset λ, which affects only the blend."""
        # At λ = 1 a method may skip the Jaccard distances, which the other values need.
        return self if self.lambda_ == 1 else self.model_copy(update={"lambda_": 0.0})


class ExpandingKReciprocal(KReciprocal):
    """A k-reciprocal method that can first apply a query expansion, with that method's settings."""

    expand: Annotated[
        Literal["none", "alpha_qe", "superglobal"], Field(description="A query expansion to run first.")
    ] = "none"
    pool: PoolSize = 100
    neighbours: Neighbours = AlphaQE().neighbours
    alpha: Alpha = AlphaQE().alpha
    beta: Beta = SuperGlobal().beta

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Create the method, with the settings of the chosen expansion and of no other."""
        relevant = {name: value for name, value in settings.items() if name not in EXPANSION_SETTINGS}
        if settings.get("expand") in _EXPANSIONS:
            expansion = _EXPANSIONS[settings["expand"]].from_settings(settings)
            relevant |= {"expand": expansion.name, **expansion.model_dump()}
        return super().from_settings(relevant)

    def to_json(self) -> dict[str, Any]:
        """Return the settings, with those of an expansion only if it is enabled."""
        relevant = {
            name: value for name, value in super().to_json().items() if name not in EXPANSION_SETTINGS
        }
        if self.expand != "none":
            relevant |= {"expand": self.expand, **self._create_expansion().model_dump()}
        return relevant

    @property
    def required_neighbour_count(self) -> int:
        """The neighbours that the expansion reads."""
        return 0 if self.expand == "none" else self._create_expansion().required_neighbour_count

    def expand_queries(self, queries: QueryBatch) -> QueryBatch:
        """Return the expanded queries, or `queries` itself if `expand` is `none`."""
        return queries if self.expand == "none" else self._create_expansion().expand_queries(queries)

    def _create_expansion(self) -> AlphaQE | SuperGlobal:
        return _EXPANSIONS[self.expand].model_validate(dict(self))
