"""Reference implementations, written from the definitions in float64, and seeded test data."""

import math
import operator

import numpy as np

METRICS = ["cosine", "l2", "ip"]


def make_clustered_vectors(count, dimension=16, group_size=8, seed=0, noise=0.6):
    """Vectors in groups of about `group_size`, in random order, and the group of each."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(max(count // group_size, 1), dimension))
    groups = random.integers(len(centres), size=count)
    return (centres[groups] + noise * random.normal(size=(count, dimension))).astype(np.float32), groups


def normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class Metric:
    """The distances of a gallery that holds `vectors`."""

    def __init__(self, name, vectors):
        self.name = name
        self.vectors = self.prepare_vectors(np.array(vectors, np.float64))
        self.offset = (self.vectors**2).sum(axis=1).max(initial=0) if name == "ip" else 1

    def prepare_vectors(self, vectors):
        return normalize(vectors) if self.name == "cosine" else vectors

    def prepare_query(self, vector):
        vector = self.prepare_vectors(np.array(vector, np.float64))
        return vector * min(1, np.sqrt(self.offset / (vector @ vector))) if self.name == "ip" else vector

    def compute_distances(self, vector, vectors=None):
        """What re-ranking calls d."""
        vectors = self.vectors if vectors is None else vectors
        if self.name == "l2":
            return ((vectors - vector) ** 2).sum(axis=1)
        return self.offset - (vectors * vector).sum(axis=1)

    def compute_pairwise_distances(self, vectors):
        distances = np.array([self.compute_distances(vector, vectors) for vector in vectors])
        np.fill_diagonal(distances, 0)
        return distances

    def compute_original_distances(self, vector):
        """The `original_distance` of every item."""
        return self.compute_distances(self.prepare_vectors(np.array(vector, np.float64))) + 1 - self.offset


def argsort_stable(distances):
    return np.argsort(distances, kind="stable")


class SetEncoding:
    """Steps 1 to 5 of the paper over one set."""

    def __init__(self, distances, k1, k2, scales=None):
        size = len(distances)
        self.k1 = min(k1, size - 1)
        self.k2 = min(k2, max(self.k1, 1))
        self.distances = distances
        self.scales = (
            np.array([replace_zero_scale(row.max()) for row in distances]) if scales is None else scales
        )
        self.scaled = np.maximum(distances, 0) / self.scales[:, None]
        self.lists = [[i] + [j for j in argsort_stable(distances[i]).tolist() if j != i] for i in range(size)]
        self.halves = [self.find_reciprocal_set(i, round(self.k1 / 2)) for i in range(size)]
        self.v = np.zeros((size, size))
        for i in range(size):
            members = self.expand_set(self.find_reciprocal_set(i, self.k1))
            self.v[i, members] = np.exp(-self.scaled[i, members])
            self.v[i] /= self.v[i].sum()
        self.w = np.array([self.v[self.lists[i][: self.k2]].mean(axis=0) for i in range(size)])

    def find_reciprocal_set(self, i, k):
        return {j for j in self.lists[i][: k + 1] if i in self.lists[j][: k + 1]}

    def expand_set(self, members):
        halves = [self.halves[j] for j in members]
        return sorted(members.union(*(half for half in halves if 3 * len(half & members) >= 2 * len(half))))

    def compute_final_distances(self, w, scaled, lambda_):
        """Steps 6 and 7."""
        return (1 - lambda_) * compare_encodings(w, self.w, "jaccard") + lambda_ * scaled

    def compute_member_distances(self, i, lambda_):
        return self.compute_final_distances(self.w[i], self.scaled[i], lambda_)


def compare_encodings(w, others, similarity):
    """J between one W and each of some others."""
    if similarity == "cosine":
        return 1 - normalize(others) @ normalize(w) if w.any() else np.ones(len(others))
    shared = np.minimum(w, others).sum(axis=1)
    return 1 - shared / (2 - shared)


def replace_zero_scale(scale):
    return scale if scale > 1e-9 else 1.0


def rerank_pool(metric, query, k1, k2, lambda_, size, excluded_row=None):
    """The final distance of every item. `excluded_row` is the row of a query by id."""
    distances = metric.compute_distances(query)
    rows = [row for row in argsort_stable(distances) if row != excluded_row][:size]
    encoded = SetEncoding(metric.compute_pairwise_distances(np.array([query, *metric.vectors[rows]])), k1, k2)
    final = 1 + np.maximum(distances, 0) / encoded.scales[0]
    final[rows] = encoded.compute_member_distances(0, lambda_)[1:]
    return final


def rerank_joint(metric, queries, k1, k2, lambda_):
    """The final distances, queries × items."""
    size = len(metric.vectors)
    encoded = SetEncoding(
        metric.compute_pairwise_distances(np.concatenate([metric.vectors, queries])), k1, k2
    )
    return np.array([encoded.compute_member_distances(size + i, lambda_)[:size] for i in range(len(queries))])


def rerank_matrices(q_g, q_q, g_g, k1, k2, lambda_):
    """The final distances under the authors' steps: squared distances, read by column, and a strict Eq. 4."""
    squares = np.block([[q_q, q_g], [q_g.T, g_g]]).astype(np.float64).T ** 2
    scaled = squares / squares.max(axis=1, keepdims=True)
    lists = argsort_stable(scaled).tolist()

    def find_mutual(i, k):
        return {j for j in lists[i][: k + 1] if i in lists[j][: k + 1]}

    v = np.zeros_like(scaled)
    for i in range(len(lists)):
        members = find_mutual(i, k1)
        halves = [find_mutual(j, round(k1 / 2)) for j in members]
        members = sorted(members.union(*(half for half in halves if 3 * len(half & members) > 2 * len(half))))
        v[i, members] = np.exp(-scaled[i, members]) / np.exp(-scaled[i, members]).sum()
    w = v if k2 == 1 else np.array([v[nearest[:k2]].mean(axis=0) for nearest in lists])
    query_count = len(q_q)
    jaccard = [compare_encodings(query, w[query_count:], "jaccard") for query in w[:query_count]]
    return (1 - lambda_) * np.reshape(jaccard, q_g.shape) + lambda_ * scaled[:query_count, query_count:]


class GalleryEncoding:
    """The `gallery` method. s is taken over `scale_rows`."""

    def __init__(self, metric, scale_rows, k1, k2, smooth=0, cameras=None):
        self.metric, self.smooth, self.vectors = metric, smooth, metric.vectors
        if smooth:
            lists = SetEncoding(metric.compute_pairwise_distances(metric.vectors), 1, 1).lists
            means = [metric.vectors[sorted(nearby[: smooth + 1])].mean(axis=0) for nearby in lists]
            self.vectors = metric.prepare_vectors(np.array(means))
        self.sample = self.vectors[scale_rows]
        scales = np.array([self.estimate_scale(vector) for vector in self.vectors])
        self.encoded = SetEncoding(metric.compute_pairwise_distances(self.vectors), k1, k2, scales)
        self.cameras = cameras and CameraEncoding(self.encoded, cameras)
        self.w = (self.encoded.w + self.cameras.w) / 2 if cameras else self.encoded.w

    def estimate_scale(self, vector):
        return replace_zero_scale(self.metric.compute_distances(vector, self.sample).max())

    def apply_guard(self, jaccard, distances, guard, excluded_row=None):
        """The Jaccard distances of a query that has these plain ones, under `guard`."""
        encoded, jaccard = self.encoded, jaccard.copy()
        for g in [row for row in argsort_stable(distances) if row != excluded_row][: encoded.k2]:
            others = np.sort(
                np.delete(encoded.distances[g], [g] if excluded_row is None else [g, excluded_row])
            )
            lead = 1 - distances[g] / others[math.ceil(encoded.k2 / 2) - 1]
            jaccard[g] = min(jaccard[g], 1 - np.interp(lead, (guard / 4, guard), (0, 1)))
        return jaccard

    def rerank_item(self, row, lambda_, **steps):
        encoded = self.encoded
        v, w = encoded.v[row], encoded.w[row]
        if self.cameras:
            v, w = (v + self.cameras.v[row]) / 2, self.w[row]
        return self.compute_final_distances(
            v, w, encoded.distances[row], encoded.scaled[row], lambda_, row, **steps
        )

    def rerank_vector(self, query, lambda_, camera=None, **steps):
        metric, encoded = self.metric, self.encoded
        if self.smooth:
            nearby = metric.vectors[argsort_stable(metric.compute_distances(query))[: self.smooth]]
            query = metric.prepare_vectors(np.mean([query, *nearby], axis=0))
        distances = metric.compute_distances(query, self.vectors)
        scaled, nearest = (
            np.maximum(distances, 0) / self.estimate_scale(query),
            argsort_stable(distances).tolist(),
        )
        k1 = encoded.k1
        members = encoded.expand_set(
            {g for g in nearest[:k1] if distances[g] <= encoded.distances[g, encoded.lists[g][k1]]}
        )
        v = compute_query_weights(members, scaled)
        w = np.mean([v, *encoded.v[nearest[: encoded.k2 - 1]]], axis=0)
        if camera is not None:
            camera_v, camera_w = self.cameras.encode_query(distances, scaled, camera)
            v, w = (v + camera_v) / 2, (w + camera_w) / 2
        return self.compute_final_distances(v, w, distances, scaled, lambda_, None, **steps)

    def compute_final_distances(
        self,
        v,
        w,
        distances,
        scaled,
        lambda_,
        excluded_row,
        similarity="jaccard",
        feedback=0,
        guard=0,
        keep_nearest=False,
    ):
        jaccard = compare_encodings(w, self.w, similarity)
        if feedback:
            best = [
                row for row in argsort_stable(jaccard.round(4)) if row != excluded_row and jaccard[row] < 1
            ][:feedback]
            jaccard = compare_encodings(np.mean([v, *self.w[best]], axis=0), self.w, similarity)
        if guard:
            jaccard = self.apply_guard(jaccard, distances, guard, excluded_row)
        if keep_nearest:
            jaccard[[row for row in argsort_stable(scaled) if row != excluded_row][:1]] = 0
        return (1 - lambda_) * jaccard + lambda_ * scaled


def compute_query_weights(members, scaled):
    v = np.zeros(len(scaled))
    v[members] = np.exp(-scaled[members])
    return v / (v.sum() + np.exp(0))


class CameraEncoding:
    """The camera-aware V and W of the items of `encoded`. An item without a camera has None."""

    def __init__(self, encoded, cameras):
        self.encoded, self.cameras, self.width = encoded, cameras, max(32, encoded.k1 + 8)
        self.sizes, self.same_camera_terms = (max(encoded.k1 // 6, 1), encoded.k1), math.ceil(encoded.k2 / 3)
        nearest = [neighbour_list[1:] for neighbour_list in encoded.lists]
        split = [
            self.split_by_camera(nearby, camera, *self.sizes)
            for nearby, camera in zip(nearest, cameras, strict=True)
        ]
        self.v = np.zeros_like(encoded.v)
        for i in range(len(cameras)):
            members = [i, *(j for j in split[i] if i in split[j])]
            self.v[i, members] = np.exp(-encoded.scaled[i, members])
            self.v[i] /= self.v[i].sum()
        self.w = np.array(
            [self.average_weights(*arguments) for arguments in zip(self.v, nearest, cameras, strict=True)]
        )

    def split_by_camera(self, nearest, camera, same_camera_count, other_count):
        same = [j for j in nearest[: self.width] if camera is not None and self.cameras[j] == camera]
        return same[:same_camera_count] + [j for j in nearest[: self.width] if j not in same][:other_count]

    def average_weights(self, v, nearest, camera):
        others = self.split_by_camera(
            nearest, camera, self.same_camera_terms - 1, self.encoded.k2 - self.same_camera_terms
        )
        return np.mean([v, *self.v[others]], axis=0)

    def encode_query(self, distances, scaled, camera):
        """A query is reciprocal to an item if, as one more item, it would be in that item's lists."""
        nearest, members = argsort_stable(distances).tolist(), []
        for g in self.split_by_camera(nearest, camera, *self.sizes):
            neighbour_list, same = self.encoded.lists[g][1 : self.width + 1], self.cameras[g] == camera
            same_kind = self.split_by_camera(
                neighbour_list, self.cameras[g], self.width * same, self.width * (not same)
            )
            size = self.sizes[not same]
            last = same_kind[size - 1] if len(same_kind) >= size else neighbour_list[-1]
            members += [g] * bool(distances[g] <= self.encoded.distances[g, last])
        v = compute_query_weights(members, scaled)
        return v, self.average_weights(v, nearest, camera)


def compute_clipped_cosine(a, b):
    return max(normalize(a) @ normalize(b), 0)


def expand_alpha_qe(metric, query, neighbours, alpha):
    """The expanded query."""
    nearby = metric.vectors[argsort_stable(metric.compute_distances(query))[:neighbours]]
    weights = [1] + [compute_clipped_cosine(query, vector) ** alpha for vector in nearby]
    return metric.prepare_vectors(np.average([query, *nearby], axis=0, weights=weights))


def rerank_superglobal(metric, query, size, neighbours, beta):
    """The pool's rows, their distances, and the query as it is passed to a later method."""
    rows = argsort_stable(metric.compute_distances(query))[:size]
    pool, refined = metric.vectors[rows], []
    for i, vector in enumerate(pool):
        nearby = [pool[j] for j in argsort_stable(metric.compute_distances(vector, pool)) if j != i][
            :neighbours
        ]
        weights = [1] + [beta * normalize(vector) @ normalize(other) for other in nearby]
        refined.append(np.average([vector, *nearby], axis=0, weights=weights))
    refined = np.array(refined)
    first = metric.compute_distances(query, refined)
    expanded = refined[argsort_stable(first)[: neighbours + 1]].max(axis=0)
    return (
        rows,
        (first + metric.compute_distances(expanded, refined)) / 2,
        metric.prepare_query((query + expanded) / 2),
    )


class Diffusion:
    """The `diffusion` method, with a dense matrix and a direct solve. Column i is the diffusion from i."""

    def __init__(self, metric, neighbours=20, damping=0.99, gamma=3, reach=500):
        self.metric, self.gamma, size = metric, gamma, len(metric.vectors)
        lists = [
            [j for j in argsort_stable(distances).tolist() if j != i][:neighbours]
            for i, distances in enumerate(metric.compute_pairwise_distances(metric.vectors))
        ]
        nearby = np.array([np.isin(np.arange(size), neighbour_list) for neighbour_list in lists])
        directions = normalize(metric.vectors)
        affinities = (nearby & nearby.T) * np.maximum(directions @ directions.T, 0) ** gamma
        roots = np.sqrt(np.maximum(affinities.sum(axis=1), 1e-300))
        laplacian = np.eye(size) - damping * affinities / roots / roots[:, None]
        self.columns = np.zeros((size, size))
        for seed in range(size):
            reached = [seed]
            for i in reached:
                reached += [j for j in lists[i] if affinities[i, j] and j not in reached]
            reached = reached[:reach]
            self.columns[reached, seed] = np.linalg.inv(laplacian[np.ix_(reached, reached)])[:, 0]

    def rerank_vector(self, query, seeds=5, keep_nearest=False, excluded_row=None):
        """The final distance of every item. `excluded_row` is the row of a query by id."""
        distances = self.metric.compute_distances(query)
        rows = [row for row in argsort_stable(distances) if row != excluded_row][:seeds]
        weights = [compute_clipped_cosine(query, self.metric.vectors[row]) ** self.gamma for row in rows]
        scores = self.columns[:, rows] @ weights
        scored, final = scores > 0, np.zeros(len(scores))
        final[scored] = np.log(1 + 1 / scores[scored])
        if keep_nearest:
            scored[rows[:1]], final[rows[:1]] = True, 0
        return np.where(scored, final, final.max() + distances)


def matches_filter(metadata, condition):
    """Whether metadata passes a filter in its JSON form."""

    def matches_field(name, operand):
        if name == "not":
            return not matches_filter(metadata, operand)
        if name in ("and", "or"):
            return (all if name == "and" else any)(matches_filter(metadata, part) for part in operand)
        values = _list_values(metadata, name.split("."))
        tests = operand if isinstance(operand, dict) else {"eq": operand}
        bounds = {key: bound for key, bound in tests.items() if key in _ORDERS}
        for key in tests.keys() - bounds:
            operands = tests[key] if key in ("in", "nin") else [tests[key]]
            if any(_is_comparable(a, b) and a == b for a in values for b in operands) != (
                key in ("eq", "in")
            ):
                return False
        return not bounds or any(
            all(_is_comparable(value, bound) and _ORDERS[key](value, bound) for key, bound in bounds.items())
            for value in values
        )

    return all(matches_field(name, operand) for name, operand in condition.items())


_ORDERS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


def _is_comparable(a, b):
    return type(a) is type(b) or {type(a), type(b)} == {int, float}


def _list_values(value, path):
    if isinstance(value, list):
        return [leaf for inner in value for leaf in _list_values(inner, path)]
    if isinstance(value, dict):
        return _list_values(value[path[0]], path[1:]) if path and path[0] in value else []
    return [] if path else [value]


def get_hit_rows(hits):
    """For galleries whose ids are row numbers."""
    return [int(hit.id) for hit in hits]


def assert_ranking(hits, expected_distances, excluded_row=None, k=None, atol=1e-5):
    """`hits` are the best k by `expected_distances`, in order, with those distances."""
    expected = np.sort(np.delete(expected_distances, [] if excluded_row is None else [excluded_row]))[:k]
    distances, rows = [hit.distance for hit in hits], get_hit_rows(hits)
    assert len(set(rows) - {excluded_row}) == len(expected) == len(rows)
    assert distances == sorted(distances)
    np.testing.assert_allclose(distances, expected_distances[rows], atol=atol, rtol=1e-5)
    np.testing.assert_allclose(distances, expected, atol=atol, rtol=1e-5)
