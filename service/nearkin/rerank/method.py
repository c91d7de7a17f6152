"""The base class of re-ranking methods: a model of their settings, and a way to score queries.

Request models are derived from the methods, and must load without numba or FAISS. So a method's module
imports kernel modules only inside functions, or under `TYPE_CHECKING`.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from nearkin import limits
from nearkin.core import Rows
from nearkin.rerank.scores import Blend

if TYPE_CHECKING:
    from nearkin.compute.ragged import Entries, RaggedArray
    from nearkin.rerank.corpus import Corpus
    from nearkin.rerank.queries import QueryBatch, Scores

type Settings = Mapping[str, Any]
"""Settings under their JSON names, with the method's name under `method`."""

Neighbours = Annotated[int, Field(ge=1, le=limits.K1, description="Nearest items that the method uses.")]
PoolSize = Annotated[int, Field(ge=1, le=limits.POOL, description="Candidates to re-rank.")]
KeepNearest = Annotated[bool, Field(description="Keep the plain nearest item at rank 1.")]


class Method(BaseModel):
    """A re-ranking method with all its settings. Each field is a setting, with its default."""

    model_config = ConfigDict(frozen=True)

    name: ClassVar[str]
    """The value of the setting `method`. A class in `methods/` that declares one is registered."""
    title: ClassVar[str] = ""
    """The label on the web page, if it differs from `name`."""
    display_order: ClassVar[int] = 100
    """The sort key in help texts, menus and reports."""
    reranks: ClassVar[bool] = True
    """False for the plain order, whose hits keep their original distances."""
    uses_whole_gallery: ClassVar[bool] = False
    """True if the method reads more of the gallery than a query's candidates."""
    needs_all_queries: ClassVar[bool] = False
    """True if the method cannot serve a single search."""
    stored_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that a gallery is built with, and that a search cannot change."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Create the method from those of `settings` that it declares."""
        return cls.model_validate(settings)

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default of each setting, by JSON name."""
        return {field.alias or name: field.default for name, field in cls.model_fields.items()}

    @classmethod
    def get_optional_steps(cls) -> dict[str, Any]:
        """Return the settings that enable a step or choose among steps, with their defaults."""
        return {
            name: value for name, value in cls.get_defaults().items() if not value or isinstance(value, str)
        }

    @classmethod
    def list_tuning_settings(cls, wide: bool) -> Iterable[Settings]:
        """Yield the settings that `tune` tries. `wide` is true when only this method is tuned."""
        yield {}

    def to_json(self) -> dict[str, Any]:
        """Return the method's name and its settings, without the optional steps that are disabled."""
        disabled = self.get_optional_steps().items()
        settings = [setting for setting in self.model_dump(by_alias=True).items() if setting not in disabled]
        return {"method": self.name, **dict(settings)}

    @property
    def required_neighbour_count(self) -> int:
        """The number of a query's nearest items that `score` reads."""
        return 0

    @property
    def keeps_plain_order(self) -> bool:
        """Whether hits come in the plain order under these settings."""
        return not self.reranks

    @property
    def precomputes(self) -> bool:
        """Whether the method overrides `precompute`."""
        return type(self).precompute is not Method.precompute

    def prepare(self, corpus: Corpus) -> None:
        """Load what `score` reads from `corpus`, so that unsupported settings are rejected early."""

    def score(self, queries: QueryBatch) -> Scores:
        """For each query, give some rows of the gallery a distance of the method's own."""
        raise NotImplementedError

    def get_blend(self) -> Blend:
        """Return how scores become final distances. By default, scored rows precede all others."""
        return Blend(1.0, 0.0, 1.0, 1.0)

    def get_scoring_key(self) -> Self:
        """Return a method that is equal for settings that differ only in the blend. `tune` scores it once."""
        return self

    def precompute(self, corpus: Corpus, rows: Rows) -> RaggedArray:
        """Compute a sparse vector for each of `rows`, which `score` reads through `get_precomputed`.

        A gallery whose default is this method stores the vectors of all rows at the build.
        """
        raise NotImplementedError

    def get_precomputation_key(self) -> Self:
        """Return a method that is equal for settings under which `precompute` gives the same result."""
        return self

    def get_precomputed(self, corpus: Corpus, rows: Rows) -> RaggedArray:
        """Return `precompute` of `rows`: from the build if `corpus` has it, and otherwise computed now."""
        lists = corpus.precomputed_lists.get(self.get_precomputation_key())
        return self.precompute(corpus, rows) if lists is None else lists.select_rows(rows)

    def list_shared_neighbours(self, query: QueryBatch, rows: Rows) -> list[Entries] | None:
        """For `explain`, list the neighbours that each of `rows` shares with one query, by weight."""
        return None
