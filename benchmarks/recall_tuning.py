"""Finding the smallest ef with which another engine reaches the target recall."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from data import WORK_DIRECTORY

TARGET_RECALL = 0.99
_MAX_EF = 4096


def compute_recall(lists: Sequence[Sequence[Any]], expected_lists: Sequence[Sequence[Any]]) -> float:
    """Return the fraction of the members of `expected_lists` that `lists` contain."""
    return sum(
        len({*actual} & {*expected}) for actual, expected in zip(lists, expected_lists, strict=True)
    ) / sum(map(len, expected_lists))


def find_min_ef(measure_recall: Callable[[int], float], ef: int) -> int | None:
    """Double ef until it reaches TARGET_RECALL, then bisect to 10%. Return None if the recall stalls."""
    low, recalls = ef, [measure_recall(ef)]
    while recalls[-1] < TARGET_RECALL:
        if ef >= _MAX_EF or (len(recalls) > 2 and recalls[-1] < recalls[-3] + 0.0005):
            return None
        low, ef = ef, 2 * ef
        recalls.append(measure_recall(ef))
    while ef - low > max(ef // 10, 1):
        middle = (low + ef) // 2
        low, ef = (low, middle) if measure_recall(middle) >= TARGET_RECALL else (middle, ef)
    return ef


def get_cached(name: str, compute: Callable[[], Any]) -> Any:
    """Return the result of `compute`, which is cached under `name` between runs."""
    path = WORK_DIRECTORY / "peer_settings.json"
    cache = {}
    if path.exists():
        cache = json.loads(path.read_text())
    if name not in cache:
        cache[name] = compute()
        path.write_text(json.dumps(cache, indent=1))
    return cache[name]
