"""A `ChunkRunner` that streams the results of a build's steps into a staged generation."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nearkin.compute.chunks import ChunkRunner, WorkerPool
from nearkin.compute.ragged import ENTRY, Entries, RaggedArray
from nearkin.core import Offsets, ProgressCallback
from nearkin.paths import list_directory
from nearkin.store.staging import StagedGeneration, load_array


class StagingRunner(ChunkRunner):
    """Stores each step's lists in `staged`, so that no process holds more than a few chunks of them.

    With `out_of_core`, which remote workers need, intermediate arrays are files too. Each is removed when its
    last view is collected, and at the latest by `close`.
    """

    def __init__(
        self, staged: StagedGeneration, progress: ProgressCallback, workers: WorkerPool, out_of_core: bool
    ) -> None:
        super().__init__(progress, workers)
        self.staged = staged
        self._out_of_core = out_of_core
        self._scratch_numbers = itertools.count()

    def close(self) -> None:
        """Remove the intermediate arrays."""
        for path in list_directory(self.staged.path, "scratch-*.npy"):
            path.unlink(missing_ok=True)

    def _store_array(
        self, shape: tuple[int, ...], dtype: DTypeLike, blocks: Iterable[NDArray[Any]]
    ) -> NDArray[Any]:
        if not self._out_of_core:
            return super()._store_array(shape, dtype, blocks)
        name = f"scratch-{next(self._scratch_numbers)}"
        path = self.staged.path / f"{name}.npy"
        self.staged.stream_array(name, shape, dtype, blocks)
        mapped = np.load(path, mmap_mode="r+")
        # A forked child that exits must not remove its parent's files.
        weakref.finalize(mapped, path.unlink, missing_ok=True).atexit = False
        return np.asarray(mapped)

    def _store_lists(self, name: str, parts: Iterable[tuple[Offsets, Entries]]) -> RaggedArray:
        offsets = [np.zeros(1, np.int64)]
        entry_count = 0

        def iter_entries() -> Iterator[Entries]:
            nonlocal entry_count
            for chunk_offsets, entries in parts:
                offsets.append(entry_count + chunk_offsets[1:])
                entry_count += len(entries)
                yield entries

        self.staged.stream_array(name, (0,), ENTRY, iter_entries())
        # The length is known only now. NumPy pads a header so that its first dimension can grow in place.
        with (self.staged.path / f"{name}.npy").open("r+b") as file:
            header = np.lib.format.header_data_from_array_1_0(np.empty(0, ENTRY))
            np.lib.format.write_array_header_1_0(file, header | {"shape": (entry_count,)})
        stored_offsets = self.staged.save_array(f"{name}.offsets", np.concatenate(offsets))
        return RaggedArray.from_arrays(stored_offsets, load_array(self.staged.path, name))
