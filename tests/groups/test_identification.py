from pathlib import Path

import numpy as np
import pytest

from groups.synthetic_identities import load_market, make_blobs, make_metadata
from nearkin import Gallery
from nearkin.errors import InputError, NotFoundError
from nearkin.groups.identification.identifier import Identifier
from reference import normalize

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "index_data" / "sample"
PEOPLE = 400
RANDOM = np.random.default_rng(1)
CENTRES = RANDOM.normal(size=(PEOPLE + 3000, 24))


def make_views(people, seed=0, noise=0.7):
    centres = CENTRES[np.asarray(people)]
    return (centres + noise * np.random.default_rng(seed).normal(size=centres.shape)).astype(np.float32)


LABELS = np.arange(4 * PEOPLE) // 4
ENROLLED = make_views(LABELS)
IMPOSTORS = np.arange(PEOPLE, len(CENTRES))


@pytest.fixture(scope="module")
def gallery():
    metadata = [{"identity": label, "site": label % 10} for label in LABELS.tolist()]
    return Gallery.build(ENROLLED, metadata=metadata)


def compute_reference_scores(vectors, labels, query, metric):
    """Each of the six identities with the nearest items, with its score, best first."""
    vectors, query = vectors.astype(np.float64), query.astype(np.float64)
    if metric == "cosine":
        vectors, query = normalize(vectors), normalize(query)
    order = np.argsort(-vectors @ query if metric == "ip" else ((vectors - query) ** 2).sum(axis=1))
    distances = {}
    for label in list(dict.fromkeys(labels[order].tolist()))[:6]:
        nearest = vectors[order[labels[order] == label][:4]]
        weights = 0.5 ** np.arange(len(nearest))
        weights /= weights.sum()
        to_mean = ((query - weights @ nearest) ** 2).sum() / (1 + weights @ weights)
        distances[label] = min(to_mean, ((query - nearest[0]) ** 2).sum())
    ranked = sorted(distances, key=distances.get)
    cohort_mean = np.mean([distances[label] for label in ranked[1:]])
    return ranked, [1 - distances[label] / cohort_mean for label in ranked]


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
def test_scores_and_hits_match_the_reference(metric):
    vectors, labels = make_blobs([1, 2, 3, 5, 8] * 8, noise=0.6)
    gallery = Gallery.build(vectors, metadata=make_metadata(labels), metric=metric)
    for query in 2 * vectors[:12] + RANDOM.normal(size=(12, 32)).astype(np.float32):
        result, (ranked, scores) = (
            gallery.identify(query, k=6),
            compute_reference_scores(vectors, labels, query, metric),
        )
        assert [candidate.identity for candidate in result.candidates] == ranked
        assert [candidate.score for candidate in result.candidates] == pytest.approx(scores, abs=1e-4)
        hits = result.candidates[0].hits
        searched = gallery.search(query, k=4, rerank="none", filter={"identity": ranked[0]})
        assert [(hit.id, hit.metadata) for hit in hits] == [(hit.id, hit.metadata) for hit in searched]
        assert [hit.distance for hit in hits] == pytest.approx([hit.distance for hit in searched], abs=1e-3)


@pytest.mark.parametrize(("rate", "views"), [(0.1, 1), (0.05, 2), (0.05, 4), (0.05, 12)])
def test_impostors_pass_at_the_requested_rate(gallery, rate, views):
    identifier = Identifier(gallery.get_snapshot(), LABELS)
    scores = identifier.find_best_identities(
        list(make_views(np.repeat(IMPOSTORS[:, None], views, axis=1), 1))
    )[1]
    assert 0.3 * rate < np.mean(scores > identifier.get_threshold(rate, views)) < 1.5 * rate


def test_long_runs_of_video_frames_keep_the_rate():
    random = np.random.default_rng(0)
    # People differ along 16 axes, and frames by noise along all 256.
    appearances = random.normal(size=(1900, 16)) @ random.normal(size=(16, 256)) / 4
    frames = appearances[:, None] + 1.2 * random.normal(size=(1900, 16, 256))
    identifier = Identifier(Gallery.build(frames[:400, :4].reshape(-1, 256)).get_snapshot(), LABELS)
    scores = identifier.find_best_identities(list(frames[400:]))[1]
    assert np.mean(scores > identifier.get_threshold(0.01, 16)) < 0.02


def test_a_low_rate_holds_on_average_over_galleries():
    rates = []
    for seed in range(4):
        vectors, people = make_blobs([4] * 400 + [1] * 2000, 24, 0.7, seed)
        identifier = Identifier(Gallery.build(vectors[people < 400]).get_snapshot(), people[people < 400])
        rates.append(
            np.mean(
                identifier.find_best_identities(vectors[people >= 400])[1] > identifier.get_threshold(0.01)
            )
        )
    assert 0.003 < np.mean(rates) < 0.015


@pytest.mark.parametrize("images_per_identity", [1, 4])
def test_confidence_is_how_often_the_first_candidate_is_right(images_per_identity):
    labels = np.arange(images_per_identity * PEOPLE) // images_per_identity
    gallery = Gallery.build(make_views(labels, noise=0.8), metadata=make_metadata(labels))
    people = np.arange(1500) % PEOPLE
    results = [gallery.identify(query) for query in make_views(people, 2, noise=0.8)]
    is_correct = np.array([result.candidates[0].identity for result in results]) == people
    confidences = np.array([result.confidence for result in results])
    assert 0.3 < is_correct.mean() < 0.95
    assert np.abs(np.bincount((confidences * 9.99).astype(int), confidences - is_correct)).sum() < 0.05 * len(
        is_correct
    )


def test_several_views_find_more(gallery):
    tracklets = make_views(np.repeat(np.arange(150)[:, None], 4, axis=1), 3)
    one = sum(gallery.identify(views[0]).identity == person for person, views in enumerate(tracklets))
    four = sum(gallery.identify(vectors=views).identity == person for person, views in enumerate(tracklets))
    assert four > one + 15
    hit = gallery.identify(vectors=tracklets[0]).candidates[0].hits[0]
    searched = gallery.search(vectors=tracklets[0], rerank="none", filter={"identity": 0})[0]
    assert (hit.id, hit.distance) == (searched.id, pytest.approx(searched.distance, abs=1e-5))


def test_items_of_the_query_are_not_enrolled(gallery):
    assert gallery.identify(ENROLLED[8]).candidates[0].score == pytest.approx(1)
    hits = [hit.id for candidate in gallery.identify(id="8", k=50).candidates for hit in candidate.hits]
    assert "8" not in hits and {"9", "10", "11"} < set(hits)
    everyone = gallery.identify(ids=["8", "9", "10", "11"], k=100).candidates
    assert len(everyone) == 100 and 2 not in [candidate.identity for candidate in everyone]


def test_k_changes_only_the_count_of_candidates(gallery):
    for query in make_views(np.arange(380, 420), 4):
        few, many = gallery.identify(query, k=1), gallery.identify(query, k=40)
        assert (few.identity, few.confidence, few.candidates) == (
            many.identity,
            many.confidence,
            many.candidates[:1],
        )
        scores = [candidate.score for candidate in many.candidates]
        assert len(scores) == 40 and scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("selected", [[3], [3, 4], list(range(40))])
def test_a_filter_names_only_its_matches_at_the_requested_rate(gallery, selected):
    options = {"filter": {"identity": {"in": selected}}}
    people = np.resize(selected, 200)
    named = [result.identity for result in gallery.identify_batch(make_views(people, 5, 0.5), **options)]
    assert np.mean(named == people) > 0.8
    others = np.concatenate([IMPOSTORS[:1000], np.arange(40, PEOPLE)])
    results = gallery.identify_batch(make_views(others, 6), **options)
    assert np.mean([result.identity is not None for result in results]) < 0.015
    assert {candidate.identity for result in results for candidate in result.candidates} <= set(selected)


def test_a_batch_equals_single_calls(gallery):
    queries = make_views(np.arange(250, 550), 7)
    for options in ({}, {"filter": {"site": 3}, "k": 2}, {"unlike": ["8"]}):
        assert gallery.identify_batch(queries, **options)[::30] == [
            gallery.identify(query, **options) for query in queries[::30]
        ]
    assert gallery.identify_batch([]) == []


@pytest.mark.parametrize("unlabelled_count", [0, 300])
@pytest.mark.parametrize("identity_count", [1, 2, 3, 10])
def test_few_identities_are_named(identity_count, unlabelled_count):
    vectors, labels = make_blobs([38] * identity_count + [1] * 900, 64, 0.6)
    order = np.argsort(labels, kind="stable")
    vectors, labels = vectors[order], labels[order]
    is_known = labels < identity_count
    is_enrolled = is_known & (np.arange(len(labels)) % 38 < 8)
    stored = np.concatenate([vectors[is_enrolled], vectors[~is_known][:unlabelled_count]])
    gallery = Gallery.build(stored, metadata=make_metadata(labels[is_enrolled]) + [{}] * unlabelled_count)
    named = np.array([result.identity for result in gallery.identify_batch(vectors)])
    assert np.mean((named == labels)[is_known & ~is_enrolled]) >= 0.75
    assert np.mean([name is not None for name in named[~is_known][300:]]) <= 0.02
    assert gallery.identify(stored[0]).candidates[0].score == pytest.approx(1)


def test_unlabelled_items_that_arrive_later_count_as_impostors(tmp_path):
    gallery = Gallery.build(ENROLLED[:1], tmp_path / "gallery", metadata=[{"identity": "a"}])
    near_copy = ENROLLED[0] + 0.1
    assert gallery.identify(near_copy).identity is None
    gallery.put([f"other-{row}" for row in range(50)], ENROLLED[8:58])
    assert gallery.identify(near_copy).identity == "a"
    assert gallery.identify(ids=iter(["other-0", "other-1"])).identity is None


def test_a_single_image_is_recognized_only_by_its_copy():
    gallery = Gallery.build(ENROLLED[:1], metadata=[{"identity": "a"}])
    assert [result.identity for result in gallery.identify_batch(ENROLLED[[0, 9]])] == ["a", None]


@pytest.mark.parametrize("identity_count", [7, 200])
def test_mislabelled_items_and_a_split_identity_leave_the_threshold_in_reach(identity_count):
    vectors, labels = make_blobs([20] * identity_count + [1] * 500, 64, 0.7)
    is_known = labels < identity_count
    is_enrolled = is_known & (np.arange(len(labels)) % 2 == 0)
    enrolled_labels = labels[is_enrolled]
    enrolled_labels[::40] = (enrolled_labels[::40] + 1) % identity_count
    enrolled_labels[np.flatnonzero(enrolled_labels == 0)[::2]] = -2
    gallery = Gallery.build(vectors[is_enrolled], metadata=make_metadata(enrolled_labels))
    named = np.array([result.identity for result in gallery.identify_batch(vectors)])
    assert np.mean((named == labels)[is_known & ~is_enrolled & (labels > 0)]) > 0.85
    assert np.mean([name is not None for name in named[~is_known]]) <= 0.02


def test_a_pair_of_look_alikes_leaves_the_threshold_in_reach():
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(200, 64))
    centres[1] = centres[0] + 0.5 * generator.normal(size=64)
    labels = np.concatenate([np.arange(7 * 34) % 7, np.arange(7, 200)])
    vectors = centres[labels] + 0.2 * generator.normal(size=(len(labels), 64))
    gallery = Gallery.build(vectors[:119], metadata=make_metadata(labels[:119]))
    named = [result.identity for result in gallery.identify_batch(vectors[119:])]
    assert np.mean(named[:119] == labels[119:238]) > 0.85
    assert set(named[119:]) == {None}


def test_classes_are_reported_as_classes():
    result = Gallery.open(SAMPLE_DIRECTORY).identify(id="trouser/08747.png")
    assert (result.labels_are_classes, result.candidates[0].identity) == (True, "trouser")
    assert "closest class" in result.note
    vectors, labels = make_blobs([60] * 5, 64, 0.6)
    assert not Gallery.build(vectors, metadata=make_metadata(labels)).identify(id="0").labels_are_classes


def test_whitening_makes_identification_no_worse(tmp_path):
    vectors, labels = make_blobs([6] * 100 + [1] * 1000, 24, 0.4)
    vectors[:, :3] += 1.5 * np.random.default_rng(2).normal(size=(len(labels), 3))
    is_enrolled = (labels < 100) & (np.arange(len(labels)) % 3 > 0)
    gallery = Gallery.build(
        vectors[is_enrolled], tmp_path / "fit", metadata=make_metadata(labels[is_enrolled])
    )

    def measure_rates():
        named = np.array(
            [result.identity for result in gallery.identify_batch(vectors, false_alarm_rate=0.05)]
        )
        found = np.mean((named == labels)[(labels < 100) & ~is_enrolled])
        return found, np.mean([name is not None for name in named[labels >= 100]])

    found_before, _ = measure_rates()
    assert gallery.fit_whitening().applied
    found, false_alarms = measure_rates()
    assert found >= found_before - 0.02 > 0.3
    assert false_alarms < 0.075


def test_identification_follows_writes(tmp_path, gallery):
    live, query = Gallery.create(tmp_path / "live", 24), ENROLLED[0]
    assert (live.identify(query).identity, live.identify(query).candidates) == (None, [])
    ids, metadata = [*map(str, range(len(LABELS)))], make_metadata(LABELS)
    live.put(ids[:8], ENROLLED[:8], metadata[:8])
    two = live.identify(query)
    assert two.identity == 0
    assert "down to 0.5" in two.note
    live.put(ids[8:160], ENROLLED[8:160], metadata[8:160])
    assert (live.identify(query).identity, live.identify(query).supported_rate) == (0, 1 / 40)
    live.put(ids[160:], ENROLLED[160:], metadata[160:])
    threshold = live.identify(query).threshold
    assert threshold == pytest.approx(gallery.identify(query).threshold)

    live.patch(ids[:4], {"identity": "Ada"})
    assert (live.identify(query).identity, live.identify(query).threshold) == ("Ada", threshold)
    live.delete(ids[:4])
    assert "Ada" not in [candidate.identity for candidate in live.identify(query, k=100).candidates]
    live.compact()
    assert live.identify(ENROLLED[4]).identity == 1


def test_only_items_with_one_identity_are_enrolled():
    metadata = [*make_metadata(LABELS[:200], "label"), {}, {"label": None}, {"label": [1, 2]}]
    gallery = Gallery.build(ENROLLED[:203], metadata=metadata)
    candidates = gallery.identify(ENROLLED[200], k=100).candidates
    assert sorted(int(hit.id) for candidate in candidates for hit in candidate.hits) == list(range(200))


def test_copies_neither_hide_the_cohort_nor_lift_the_threshold():
    labels = np.concatenate([LABELS[:400], np.zeros(1500, int), 1000 + np.arange(20)])
    vectors = np.concatenate([ENROLLED[:400], np.tile(ENROLLED[0], (1500, 1)), ENROLLED[100:180:4]])
    gallery = Gallery.build(vectors, metadata=make_metadata(labels))
    result = gallery.identify(ENROLLED[0] + 0.05)
    assert (result.identity, len(result.candidates)) == (0, 5)
    clean = Gallery.build(ENROLLED[:400], metadata=make_metadata(LABELS[:400]))
    assert result.threshold == pytest.approx(clean.identify(ENROLLED[0]).threshold, abs=0.1)


def test_identical_vectors_accept_nobody():
    result = Gallery.build(np.ones((40, 4)), metadata=make_metadata(LABELS[:40])).identify([1, 1, 1, 1])
    assert (result.identity, result.threshold) == (None, None)
    assert result.confidence < 0.2


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"by": "identiy"}, InputError, "identity"),
        ({"false_alarm_rate": 0}, InputError, "false_alarm_rate"),
        ({"false_alarm_rate": float("nan")}, InputError, "false_alarm_rate"),
        ({"k": 0}, InputError, "k is 0"),
        ({"rerank": "none"}, InputError, "no option 'rerank'"),
        ({"id": "unknown_value", "vector": None}, NotFoundError, "unknown_value"),
        ({"vector": [1, 2]}, InputError, "dimensions"),
    ],
)
def test_bad_queries(gallery, options, error, cause):
    with pytest.raises(error, match=cause):
        gallery.identify(**{"vector": ENROLLED[0], **options})


def test_a_gallery_without_identities_is_rejected():
    with pytest.raises(InputError, match="`identity` or `label`"):
        Gallery.build(ENROLLED[:10]).identify(ENROLLED[0])


@pytest.mark.parametrize(("count", "minimum"), [(375, 0.003), (40, 0)])
def test_market(data, count, minimum):
    (vectors, people), (queries, query_people) = load_market(data, "gallery"), load_market(data, "query")
    random = np.random.default_rng(0)
    enrolled = random.permutation(np.unique(query_people))[:count]
    rows = np.concatenate([random.permutation(np.flatnonzero(people == one))[:4] for one in enrolled])
    identifier, known = (
        Identifier(Gallery.build(vectors[rows]).get_snapshot(), people[rows]),
        np.isin(query_people, enrolled),
    )
    best, scores = identifier.find_best_identities(queries)
    accepted = scores > identifier.get_threshold(0.01)
    assert minimum <= accepted[~known].mean() <= 0.02
    assert (accepted & (best == query_people))[known].mean() > 0.6


@pytest.mark.parametrize("unknown_value", ["unknown", "Unknown", "", -1])
def test_items_of_unknown_identity_are_not_one_person(unknown_value):
    metadata = [{"identity": label if label < 50 else unknown_value} for label in LABELS[:400].tolist()]
    gallery = Gallery.build(ENROLLED[:400], metadata=metadata)
    result = gallery.identify(ENROLLED[399], k=100)
    assert result.identity is None
    assert unknown_value not in [candidate.identity for candidate in result.candidates]
