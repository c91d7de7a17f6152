"""The hits that a report gives the page for its most changed queries."""

import numpy as np
import pytest

from nearkin import Gallery, evaluate
from web.gallery_fixtures import IDS, METADATA, VECTORS


def list_examples(report):
    assert report.examples.gained and report.examples.lost
    return report.examples.gained + report.examples.lost


@pytest.mark.parametrize("rerank", [{"method": "gallery", "k1": 15, "k2": 4}, {"method": "pool", "pool": 30}])
def test_hits_are_those_of_a_gallery_built_with_the_settings(tmp_path, rerank):
    options = {"ids": IDS, "metadata": METADATA, "metric": "l2"}
    gallery, reference = (
        Gallery.build(VECTORS, k1=5, k2=2, **options),
        Gallery.build(VECTORS, k1=15, k2=4, **options),
    )
    rerank = {"k1": 15, "k2": 4, "lambda": 0.3, "smooth": 0, "feedback": 0, **rerank}
    for example in list_examples(evaluate(gallery, rerank=rerank, per_query=True)):
        for hits, settings in ((example.baseline_hits, "none"), (example.reranked_hits, rerank)):
            assert [hit.id for hit in hits] == [
                hit.id for hit in reference.search(id=example.id, k=20, rerank=settings)
            ]


@pytest.mark.parametrize("method", ["joint", "gallery"])
def test_the_marks_of_a_whole_ranking_give_its_score(tmp_path, method):
    gallery = Gallery.build(VECTORS[:24], tmp_path / "few", ids=IDS[:24], metadata=METADATA[:24], k1=4, k2=2)
    gallery.delete(IDS[:3])
    for example in list_examples(evaluate(gallery, rerank={"method": method, "lambda": 0.3}, per_query=True)):
        for hits, score in (
            (example.baseline_hits, example.baseline),
            (example.reranked_hits, example.reranked),
        ):
            assert {hit.id for hit in hits} == set(IDS[3:24]) - {example.id}
            is_relevant = np.array([hit.mark == "right" for hit in hits])
            assert (is_relevant.cumsum() / np.arange(1, 21))[is_relevant].mean() == pytest.approx(score)
