import subprocess
import sys

SCRIPT = """
import multiprocessing, sys
import faiss, numpy as np
from nearkin import Gallery

vectors = np.random.default_rng(0).normal(size=(1500, 32)).astype(np.float32)
imported = faiss.index_factory(32, "IVF8,PQ4x4np")
# This starts OpenMP's threads, whatever the number of CPUs.
faiss.omp_set_num_threads(2)
imported.train(vectors)
imported.add(vectors)
faiss.write_index(imported, "imported.faiss")
gallery = Gallery.build(vectors, "parent", index="IVF8,SQ8")

def build_and_compact():
    assert len(Gallery.build(vectors, "child", index="HNSW8")) == 1500
    assert len(Gallery.build("imported.faiss", "imported")) == 1500
    gallery.put(["new"], vectors[:1])
    gallery.compact()
    assert faiss.omp_get_max_threads() == 2

child = multiprocessing.get_context("fork").Process(target=build_and_compact)
child.start()
child.join(240)
status = child.exitcode
child.kill()
sys.exit(status != 0 or len(gallery) != 1501)
"""


def test_a_forked_child_builds_and_compacts(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
