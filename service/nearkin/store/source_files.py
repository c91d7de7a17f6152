"""The record of which items came from a directory of images, and from which version of each file.

Each id has a *state*. It is the file's fingerprint while the item follows its file, and the negated
fingerprint once another write has replaced or deleted the item. Ids are stored only as hashes, so that the
record keeps nothing of an erased item.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from nearkin.core import Offsets
from nearkin.paths import path_exists
from nearkin.store.staging import StagedGeneration, load_array

_ARRAY_NAME = "source_files"
UNTRACKED = 0
VERSION_UNKNOWN = 1
"""The item came from its file before format 3, which introduced fingerprints."""
ORIGIN_UNKNOWN = 2
"""As `VERSION_UNKNOWN`, unless the item was put as a vector: an older compaction lost the difference."""


class SourceChange(NamedTuple):
    """The effect of one batch on the record."""

    written_ids: Sequence[str]
    deleted_ids: Sequence[str]
    fingerprints: Sequence[int] | None
    """For a batch of a sync, the fingerprint of each written id. None for any other batch."""


@dataclass(frozen=True)
class SourceFiles:
    """The state of each tracked id, sorted by the id's hash."""

    id_hashes: Offsets
    states: Offsets

    @classmethod
    def from_mapping(cls, states_by_id: Mapping[str, int]) -> SourceFiles:
        """Create the record of some ids."""
        return cls(np.empty(0, np.int64), np.empty(0, np.int64))._update(states_by_id)

    @classmethod
    def load(cls, generation: Path) -> SourceFiles | None:
        """Map the record of a generation, or return None if it was stored before format 3."""
        if not path_exists(generation / f"{_ARRAY_NAME}.npy"):
            return None
        return cls(*load_array(generation, _ARRAY_NAME))

    def save(self, staged: StagedGeneration) -> None:
        """Store the record in a staged generation."""
        staged.save_array(_ARRAY_NAME, np.stack([self.id_hashes, self.states]))

    def get_states(self, ids: Iterable[str]) -> list[int]:
        """Return the state of each id."""
        id_hashes = _hash_ids(ids)
        if not len(self.id_hashes):
            return [UNTRACKED] * len(id_hashes)
        indices = self.id_hashes.searchsorted(id_hashes).clip(max=len(self.id_hashes) - 1)
        is_tracked = self.id_hashes[indices] == id_hashes
        states: list[int] = np.where(is_tracked, self.states[indices], UNTRACKED).tolist()
        return states

    def apply_changes(self, changes: Sequence[SourceChange]) -> SourceFiles:
        """Return the record after successive batches."""
        ids = list({id for change in changes for id in (*change.written_ids, *change.deleted_ids)})
        states = dict(zip(ids, self.get_states(ids), strict=True))
        for written_ids, deleted_ids, fingerprints in changes:
            if fingerprints is None:
                states.update((id, -abs(states[id])) for id in (*written_ids, *deleted_ids))
            else:
                states.update(dict.fromkeys(deleted_ids, UNTRACKED))
                states.update(zip(written_ids, fingerprints, strict=True))
        return self._update(states) if states else self

    def _update(self, states_by_id: Mapping[str, int]) -> SourceFiles:
        id_hashes = np.concatenate([_hash_ids(states_by_id), self.id_hashes])
        states = np.concatenate([np.fromiter(states_by_id.values(), np.int64), self.states])
        # Of equal hashes, `unique` keeps the first, which is the new one.
        id_hashes, indices = np.unique(id_hashes, return_index=True)
        is_tracked = states[indices] != UNTRACKED
        return SourceFiles(id_hashes[is_tracked], states[indices][is_tracked])


def _hash_ids(ids: Iterable[str]) -> Offsets:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, ids)), np.uint64).view(np.int64)
