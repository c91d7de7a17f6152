import numpy as np
import pytest

from nearkin import Rerank
from nearkin.compute.vector_store import VectorStore, prepare_vectors
from nearkin.index.knn_graph import build_knn_graph
from nearkin.rerank.cohesion import measure_cohesion
from nearkin.rerank.defaults import choose_defaults, choose_k2


def make_groups(groups, size, *, dimension=48, spread=0.7, seed=0):
    random = np.random.default_rng(seed)
    centres = np.repeat(random.normal(size=(groups, dimension)), size, axis=0)
    return centres + spread * random.normal(size=centres.shape)


def build_graph(vectors, metric="cosine"):
    space = VectorStore.from_array(prepare_vectors(vectors, metric), metric)
    return build_knn_graph(space, 32).table


def choose_settings(vectors, metric="cosine"):
    settings, reason = choose_defaults(build_graph(vectors, metric))
    return Rerank(**settings), reason


@pytest.mark.parametrize("padded", [False, True])
def test_cohesion_equals_a_count_over_sets(padded):
    table = build_graph(make_groups(20, 4)).copy()
    if padded:
        table["row"][::3, 5:] = -1
    [cohesion] = measure_cohesion(table, 12)
    for k in range(2, 13):
        near = [set(table_row[1 : k + 1]) - {-1} for table_row in table["row"].tolist()]
        links = sum(len(neighbours & near[other]) for neighbours in near for other in neighbours)
        back_links = sum(row in near[other] for row, neighbours in enumerate(near) for other in neighbours)
        assert cohesion.shared[k] == pytest.approx(links / (80 * k * (k - 1)))
        assert cohesion.mutual[k] == pytest.approx(back_links / (80 * k))


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
@pytest.mark.parametrize("size", [3, 4, 8, 12])
def test_k1_follows_the_group_size(size, metric):
    settings, reason = choose_settings(make_groups(1200 // size, size), metric)
    assert size <= settings.k1 <= size + 3
    assert settings.lambda_ <= 0.5
    assert f"groups of about {size}:" in reason


def test_large_groups_get_the_papers_sizes():
    settings, reason = choose_settings(make_groups(15, 80))
    assert (settings.k1, settings.k2, settings.lambda_) == (20, 6, 0.3)
    assert "more than 32" in reason


def test_pairs_get_short_lists_and_little_weight():
    settings, reason = choose_settings(make_groups(400, 2))
    assert (settings.k1, settings.k2, settings.lambda_) == (3, 2, 0.8)
    assert reason.startswith("pairs")


@pytest.mark.parametrize("dimension", [12, 64, 512])
@pytest.mark.parametrize("count", [300, 2500])
def test_scattered_points_keep_the_plain_order(count, dimension):
    settings, reason = choose_settings(make_groups(count, 1, dimension=dimension))
    assert settings.lambda_ == 1
    assert reason.startswith("plain order")


def test_groups_count_rather_than_clusters_of_groups():
    clusters = np.repeat(make_groups(40, 1, spread=0, seed=1), 32, axis=0)
    assert choose_settings(2 * clusters + make_groups(320, 4, spread=0.5))[0].k1 <= 6


def test_groups_are_found_among_many_distractors():
    vectors = np.concatenate([make_groups(10, 50, dimension=96), make_groups(8000, 1, dimension=96, seed=1)])
    settings, reason = choose_settings(vectors)
    assert (settings.k1, settings.lambda_) == (20, 0.3)
    assert "stand out" in reason


@pytest.mark.parametrize("count", [0, 1, 2, 5, 29])
def test_too_few_items_keep_the_plain_order(count):
    settings, reason = choose_settings(make_groups(count, 1))
    assert settings.lambda_ == 1
    assert reason.endswith(f"had {count}")


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
@pytest.mark.parametrize("distinct", [1, 2, 7])
@pytest.mark.parametrize("copies", [30, 33, 200])
def test_duplicates_give_usable_settings(distinct, copies, metric):
    settings, reason = choose_settings(make_groups(distinct, copies, spread=0), metric)
    assert 1 <= settings.k2 <= settings.k1 <= 20
    assert "nan" not in reason


def test_the_sample_of_items_is_seeded():
    graph = build_graph(make_groups(900, 5, spread=1.2))
    assert choose_defaults(graph) == choose_defaults(graph)


def test_k2_grows_with_k1_and_never_passes_it():
    sizes = [choose_k2(k1) for k1 in range(1, 101)]
    assert choose_k2(20) == 6
    assert sizes == sorted(sizes)
    assert all(1 <= k2 <= k1 for k1, k2 in enumerate(sizes, 1))
