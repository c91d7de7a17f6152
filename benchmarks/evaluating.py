"""Evaluation and tuning against torchreid's re-ranking, and against the bare matrix product.

torchreid takes about 13 GB on Market-1501. Its time covers the distances, `re_ranking` and the sort that
its scorers begin with, and leaves out the rest of their work.
"""

import json
import runpy
import sys
from importlib.metadata import distribution

import numpy as np

import engines
import nearkin
from data import WORK_DIRECTORY, create_parser, load_dataset
from load import NEARKIN, measure_medians, run_measured, start_table


def run_torchreid(gallery_file: str, query_file: str) -> None:
    # Its package imports PyTorch and OpenCV, which this one module does not need.
    module = distribution("torchreid").locate_file("torchreid/reid/utils/rerank.py")
    gallery, queries = np.load(gallery_file), np.load(query_file)
    distances = [1 - a @ b.T for a, b in ((queries, gallery), (queries, queries), (gallery, gallery))]
    runpy.run_path(str(module))["re_ranking"](*distances).argsort(axis=1)


def main() -> None:
    data = load_dataset(create_parser(__doc__).parse_args())
    path = engines.build_gallery(data)[0]
    queries, ids = WORK_DIRECTORY / "queries.npy", WORK_DIRECTORY / "queries.txt"
    np.save(queries, data.queries)
    ids.write_text("\n".join(data.query_ids))
    flags = [path, "--queries", queries, "--query-ids", ids, "--json"]
    flags += ["--truth", data.truth] if data.truth else ["--protocol", "market"]
    paper = ["--k1", 20, "--k2", 6, "--lambda", 0.3]
    commands = {
        "torchreid": [sys.executable, __file__, "torchreid", WORK_DIRECTORY / f"{data.name}.npy", queries],
        "`evaluate --rerank joint`": [*NEARKIN, "evaluate", *flags, "--rerank", "joint", *paper],
        "`evaluate --rerank gallery`": [*NEARKIN, "evaluate", *flags, "--rerank", "gallery", *paper],
        "`tune`": [*NEARKIN, "tune", *flags],
    }
    print_row = start_table("Whole command", "Seconds", "Peak, GB", "Result")
    for name, command in commands.items():
        if name.startswith("`evaluate"):
            run_measured(command)  # The first run may compile kernels.
        seconds, peak, output = run_measured(command)
        report, result = json.loads(output or "{}"), ""
        if "grid" in report:
            result = f"{len(report['grid'])} settings, held-out {100 * report['held_out']:.2f}"
        elif report:
            result = ", ".join(f"{100 * part['map']:.2f} mAP" for part in report["reranked"].values())
        print_row(name, f"{seconds:.1f}", f"{peak / 1e9:.2f}", result)

    gallery = nearkin.Gallery.open(path)
    arguments = {"queries": data.queries, "query_ids": data.query_ids, "rerank": "none"}
    arguments |= {"truth": data.truth} if data.truth else {"protocol": "market"}
    seconds, product_seconds = measure_medians(
        lambda: nearkin.evaluate(gallery, **arguments), lambda: data.queries @ data.vectors.T
    )
    print(f"\nIn process, plain: {seconds:.3f} s, {seconds / product_seconds:.2f}x the matrix product")


if __name__ == "__main__":
    run_torchreid(*sys.argv[2:]) if sys.argv[1:2] == ["torchreid"] else main()
