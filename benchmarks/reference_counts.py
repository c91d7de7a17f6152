"""The speed-up of a kernel without reference counts, which numba's private option `_nrt` controls."""

import numba
import numpy as np

from load import measure_medians, start_table
from nearkin.compute.ragged import RaggedArray, get_list, make_entries


def accumulate_lists(lists: RaggedArray, rows: np.ndarray, sums: np.ndarray) -> None:
    """The inner loop of the Jaccard distance: short slices of an inverted index."""
    for row in rows:
        for entry in get_list(lists, row):
            sums[entry.row] += entry.value


def main() -> None:
    random, size = np.random.default_rng(0), 20_000
    rows, sums = random.integers(size, size=1_000_000, dtype=np.int32), np.zeros(size, np.float32)
    with_refcounts, without_refcounts = (
        numba.njit(_nrt=counts)(accumulate_lists) for counts in (True, False)
    )
    print_row = start_table("Entries a list", "With reference counts, ns a list", "Without", "Ratio")
    for length in (4, 16, 64):
        lists = RaggedArray.from_table(make_entries(random.integers(size, size=(size, length)), 1.0))
        runs = [
            lambda run=run, lists=lists: run(lists, rows, sums) for run in (with_refcounts, without_refcounts)
        ]
        for run in runs:
            run()
        slow, fast = measure_medians(*runs)
        print_row(str(length), f"{1e3 * slow:.1f}", f"{1e3 * fast:.1f}", f"{slow / fast:.1f}")


if __name__ == "__main__":
    main()
