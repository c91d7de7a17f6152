"""A process to be killed. It runs numbered random steps for ever, and prints each number once done."""

import itertools
import os
import sys

import numpy as np

from nearkin import Gallery

ID_COUNT = 40
STEP_PROBABILITIES = {
    "put": 0.44,
    "patch": 0.14,
    "patch by filter": 0.08,
    "delete": 0.1,
    "delete by filter": 0.08,
    "compact": 0.12,
    "build": 0.04,
}


def generate_step(number):
    """Return the kind of step `number`, and its ids."""
    random = np.random.default_rng(number)
    kind = random.choice([*STEP_PROBABILITIES], p=[*STEP_PROBABILITIES.values()])
    return str(kind), [*map(str, random.choice(ID_COUNT, 8, replace=False))]


def generate_vector(id, number):
    return [float(id), float(number), 1.0]


def apply_step_to_model(items, number):
    """Return `items`, which maps each id to its metadata in listing order, after step `number`."""
    kind, ids = generate_step(number)
    written = {id: {"step": number, "shelf": int(id) % 4} for id in ids}
    if kind.endswith("by filter"):
        ids = [id for id in items if items[id]["shelf"] == number % 4]
    if kind.startswith("delete"):
        return {id: fields for id, fields in items.items() if id not in ids}
    if kind.startswith("patch"):
        return items | {id: items[id] | {"patched": number} for id in ids if id in items}
    return {"put": items | written, "build": written, "compact": items}[kind]


def run_step(gallery, number):
    kind, ids = generate_step(number)
    vectors = [generate_vector(id, number) for id in ids]
    metadata = [{"step": number, "shelf": int(id) % 4} for id in ids]
    if kind == "put":
        gallery.put(ids, vectors, metadata)
    elif kind == "delete":
        gallery.delete(ids, missing_ok=True)
    elif kind == "delete by filter":
        gallery.delete(filter={"shelf": number % 4})
    elif kind == "patch":
        gallery.patch(ids, {"patched": number}, missing_ok=True)
    elif kind == "patch by filter":
        gallery.patch(filter={"shelf": number % 4}, metadata={"patched": number})
    elif kind == "compact":
        gallery.compact()
    else:
        Gallery.build(
            vectors, gallery.path, ids=ids, metadata=metadata, metric="l2", k1=3, discard_writes=True
        )


def main(directory):
    """Fork a writer for each line of input, so that the libraries and kernels load only once."""
    warm = Gallery.build(np.eye(3), directory + "-warm", k1=3)
    warm.put(["a"], [[1, 2, 3]])
    for line in sys.stdin:
        if not (child := os.fork()):
            gallery = Gallery.open(directory)
            print(os.getpid(), flush=True)
            for number in itertools.count(int(line)):
                run_step(gallery, number)
                os.write(1, b"%d\n" % number)
        print("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
