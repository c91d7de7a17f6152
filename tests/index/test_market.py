"""Default searches of Market-1501 against exact ones, for real queries of each hard kind."""

import numpy as np
import pytest

import reference
from nearkin import Gallery

from .agreement import measure_agreement


def assert_reported_recall(gallery, queries):
    assert gallery.info().index.startswith("PCA") and gallery.info().index.endswith(",HNSW16,SQ8")
    for rerank in ("none", None):
        recall = measure_agreement(gallery, queries, rerank=rerank)
        assert recall >= 0.99 and gallery.info().recall == pytest.approx(recall, abs=0.01)


def read_split(data, split):
    """Return the vectors of `gallery` or `query`, and the identity of each."""
    names = (data / "market1501" / f"{split}_ids.txt").read_text().split()
    vectors = np.load(data / "market1501" / f"{split}.npy").astype(np.float32)
    return vectors, np.array([name.split("_")[0] for name in names])


def test_enrolled_people_unenrolled_people_and_another_domain(data):
    (items, identities), (queries, query_identities) = read_split(data, "gallery"), read_split(data, "query")
    unenrolled = np.unique(query_identities)[::5]
    gallery = Gallery.build(items[~np.isin(identities, unenrolled)])
    assert_reported_recall(gallery, queries[~np.isin(query_identities, unenrolled)][::4])
    assert_reported_recall(gallery, queries[np.isin(query_identities, unenrolled)])
    assert measure_agreement(gallery, queries[::16, np.random.default_rng(0).permutation(512)]) >= 0.95


def test_video_frames(data):
    items, identities = read_split(data, "gallery")
    frames = reference.normalize(items[np.unique(identities, return_index=True)[1]]).repeat(12, axis=0)
    frames += np.random.default_rng(0).normal(scale=0.1 / 512**0.5, size=frames.shape)
    assert_reported_recall(Gallery.build(frames), read_split(data, "query")[0][::4])
