"""The peers that run inside a Python process: Qdrant Edge, zvec and SymphonyQG. Their indexes are cached."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import qdrant_edge as qdrant
import zvec
from rabitqlib import SymqgIndex

from data import WORK_DIRECTORY, Dataset, generate_metadata

type Search = Callable[[np.ndarray], Any]


def build_once(path: Path, build: Callable[[Path], None]) -> str:
    """Return the `path` of an index, after calling `build` unless an earlier run has completed it."""
    marker = path.with_name(f"{path.name}.finished")
    if not marker.exists():
        shutil.rmtree(path, ignore_errors=True)
        build(path)
        marker.touch()
    return str(path)


class Peer(ABC):
    """An engine whose recall is tuned by `ef`, separately for each of its `variants`."""

    name: str
    variants: tuple[float, ...] = (0,)

    @abstractmethod
    def make_search(self, k: int, field: str | None, ef: int, variant: float) -> Search:
        """Return a function that searches for one query, with all other arguments prepared."""

    def get_min_ef(self, k: int, variant: float) -> int:
        """Return the ef at which tuning starts."""
        return k

    def get_rows(self, result: Any) -> list[int]:
        """Return the rows in the result of one search."""
        return [int(hit.id) for hit in result]


class QdrantEdge(Peer):
    """Qdrant's default HNSW graph, in its fastest layout: one segment, with int8 codes in memory."""

    name = "Qdrant Edge"
    variants = (-1, 0, 1.2, 1.5, 2, 4)
    """The oversampling factor for rescoring. 0 disables rescoring, and −1 quantization."""

    def __init__(self, data: Dataset) -> None:
        directory = build_once(WORK_DIRECTORY / f"{data.name}.qdrant", lambda path: self._build(path, data))
        self._shard = qdrant.EdgeShard.load(directory)

    def make_search(self, k: int, field: str | None, ef: int, variant: float) -> Search:
        """See `Peer.make_search`."""
        quantization = qdrant.QuantizationSearchParams(
            ignore=variant < 0, rescore=variant > 0, oversampling=max(variant, 1)
        )
        params = qdrant.SearchParams(hnsw_ef=ef, quantization=quantization)
        condition = None
        if field:
            condition = qdrant.Filter(must=[qdrant.FieldCondition(field, match=qdrant.MatchValue(0))])
        search, request, nearest = self._shard.search, qdrant.SearchRequest, qdrant.Query.Nearest
        # Converting to a list and passing that is faster than passing the array.
        return lambda query: search(request(nearest(query.tolist()), k, filter=condition, params=params))

    def get_min_ef(self, k: int, variant: float) -> int:
        """Return the number of candidates that are rescored, below which ef has no effect."""
        return int(k * max(variant, 1))

    @staticmethod
    def _build(path: Path, data: Dataset) -> None:
        path.mkdir()
        size, dimension = data.vectors.shape
        config = qdrant.EdgeConfig(
            vectors=qdrant.EdgeVectorParams(dimension, qdrant.Distance.Dot),
            quantization_config=qdrant.ScalarQuantizationConfig(qdrant.ScalarType.Int8, always_ram=True),
            optimizers=qdrant.EdgeOptimizersConfig(
                default_segment_number=1, max_segment_size=10**8, indexing_threshold=1
            ),
        )
        shard = qdrant.EdgeShard.create(str(path), config)
        fields = generate_metadata(size)
        for field in fields[0]:
            shard.update(qdrant.UpdateOperation.create_field_index(field, qdrant.PayloadSchemaType.Integer))
        for start in range(0, size, 1000):
            vectors = enumerate(data.vectors[start : start + 1000].tolist(), start)
            points = [qdrant.Point(row, vector, fields[row]) for row, vector in vectors]
            shard.update(qdrant.UpdateOperation.upsert_points(points))
        while shard.optimize():
            pass
        shard.close()


class Zvec(Peer):
    """zvec's HNSW over float16, with 16 links a row, which is faster than its default of 50."""

    name = "zvec"

    def __init__(self, data: Dataset) -> None:
        directory = build_once(WORK_DIRECTORY / f"{data.name}.zvec", lambda path: self._build(path, data))
        self._collection = zvec.open(directory, zvec.CollectionOption(read_only=True))

    def make_search(self, k: int, field: str | None, ef: int, variant: float) -> Search:
        """See `Peer.make_search`."""
        param, search = zvec.HnswQueryParam(ef=ef), self._collection.query
        condition = field and f"{field} = 0"
        return lambda query: search(
            zvec.Query("vector", vector=query, param=param), topk=k, filter=condition, output_fields=[]
        )

    @staticmethod
    def _build(path: Path, data: Dataset) -> None:
        size, dimension = data.vectors.shape
        fields = generate_metadata(size)
        index = zvec.HnswIndexParam(
            zvec.MetricType.IP, 16, 200, quantize_type=zvec.QuantizeType.FP16, use_contiguous_memory=True
        )
        schema = zvec.CollectionSchema(
            "gallery",
            [
                zvec.FieldSchema(name, zvec.DataType.INT32, index_param=zvec.InvertIndexParam())
                for name in fields[0]
            ],
            zvec.VectorSchema("vector", zvec.DataType.VECTOR_FP32, dimension, index),
        )
        collection = zvec.create_and_open(str(path), schema)
        for start in range(0, size, 1000):
            vectors = enumerate(data.vectors[start : start + 1000].tolist(), start)
            collection.insert(
                [
                    zvec.Doc(str(row), vectors={"vector": vector}, fields=fields[row])
                    for row, vector in vectors
                ]
            )
        collection.optimize()
        collection.flush()


class SymphonyQG(Peer):
    """rabitqlib's SymphonyQG graph. It returns only rows and distances, and supports no filter or update."""

    name = "SymphonyQG"
    variants = (32, 64)
    """The degree of the graph."""

    def __init__(self, data: Dataset) -> None:
        self._indexes = {}
        for degree in self.variants:
            path = WORK_DIRECTORY / f"{data.name}.symqg{degree}"
            self._indexes[degree] = SymqgIndex.load(
                build_once(path, partial(self._build, data=data, degree=degree))
            )

    def make_search(self, k: int, field: str | None, ef: int, variant: float) -> Search:
        """Return a function that searches for one query or a batch, on one thread."""
        search = self._indexes[variant].search
        return lambda queries: search(queries if queries.ndim == 2 else queries[None], k, ef, num_threads=1)

    def get_rows(self, result: Any) -> list[int]:
        """Return the rows in the result of one search."""
        return result[0][0].tolist()

    @staticmethod
    def _build(path: Path, data: Dataset, degree: int) -> None:
        index = SymqgIndex(data.vectors.shape[1], max_degree=degree, seed=0)
        index.add(data.vectors)
        index.save(path)
