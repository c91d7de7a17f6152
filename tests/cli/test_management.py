import json
import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

import faiss
import numpy as np
import pytest
import scipy.io

import nearkin
from api.shop import IDS, QUERIES, VECTORS, encode_png, find_nearest, get_hit_ids, write_images, write_model
from nearkin import Gallery
from servers import COMMAND, make_environment, run_server


def write_index(name, factory="Flat"):
    index, unit_vectors = faiss.index_factory(16, factory, faiss.METRIC_INNER_PRODUCT), VECTORS.copy()
    faiss.normalize_L2(unit_vectors)
    index.train(unit_vectors)
    index.add(unit_vectors)
    faiss.write_index(index, name)


SOURCES = {
    "a.npy": lambda name: np.save(name, np.asfortranarray(VECTORS, ">f8")),
    "a.npz": lambda name: np.savez(name, gallery=VECTORS, query=QUERIES),
    "a.mat": lambda name: scipy.io.savemat(name, {"X": VECTORS.T, "Q": QUERIES.T}),
    "a.csv": lambda name: np.savetxt(name, VECTORS, delimiter=","),
    "a.jsonl": lambda name: Path(name).write_text("\n".join(map(json.dumps, VECTORS.tolist()))),
    "a.fvecs": lambda name: np.c_[np.full(240, 16, "<i4"), VECTORS.view("<i4")].tofile(name),
    "flat.faiss": write_index,
    "hnsw.index": lambda name: write_index(name, "HNSW8"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_build(cli, name):
    SOURCES[name](name)
    built = cli.run_json("build --out built --ids ids.txt --metadata labels.csv --k1 5 --k2 2", name)
    assert (built["size"], built["dimension"], built["rerank"]["k1"]) == (240, 16, 5)
    assert cli.run_json("info built") == built
    first = cli.run_json("search built --vector queries.npy --rerank none --exact")["results"][0]
    assert get_hit_ids(first) == find_nearest(QUERIES[0])[0]
    assert first["hits"][0]["metadata"] == {"label": "g0"}


def test_approximate_vectors_are_reported(cli):
    write_index("codes.faiss", "SQ4")
    result = cli("build codes.faiss --out built --json")
    assert json.loads(result.out)["approximate_vectors"] and "only approximate" in result.err


def test_build_flags(cli):
    np.save("columns.npy", VECTORS.T)
    built = cli.run_json(
        "build columns.npy --out built --layout columns --metric l2 --index HNSW8 --shards 2"
    )
    assert (built["size"], built["metric"], built["index"][:5], built["shards"]) == (240, "l2", "HNSW8", 2)
    assert (
        cli.run_json("build --out built --dimension 3 --overwrite").items()
        >= {"size": 0, "dimension": 3}.items()
    )


def test_building_from_images(cli):
    write_model("model.onnx")
    (write_images(Path("photos")) / "broken.jpg").write_text("not an image")
    Path("query.png").write_bytes(encode_png((250, 20, 10), (20, 10, 230)))
    assert "left out broken.jpg" in cli("build photos --out built --model model.onnx").err
    hits = cli.run_json("search built --image query.png --box 32,0,64,32 -k 3")
    assert sorted(get_hit_ids(hits)) == ["blue/0.png", "blue/1.png", "blue/2.png"]
    assert cli.run_json("evaluate built")["baseline"]["all"]["map"] == 1

    written = cli.run_json("embed photos --out a.npz --model model.onnx --mean 0 --std 1/255")
    assert written == {"out": "a.npz", "vectors": 9, "queries": 0, "left_out": ["broken.jpg"]}
    np.testing.assert_allclose(
        Gallery.build("a.npz", metric="l2").get("red/0.png").vector, (250, 20, 10), 1e-4
    )
    assert "--overwrite" in cli.expect_error("embed photos --out a.npz")


def test_sync_while_the_gallery_is_served(cli):
    photos = write_images(Path("photos"))
    cli("build photos --out built --model", write_model(Path("model.onnx")))
    with run_server("built") as server, nearkin.connect(server.url) as served:
        served.patch("red/0.png", {"price": 5})
        served.put(["uploaded"], pictures=[encode_png((9, 9, 200))])
        assert "nearkin sync" in cli.expect_error("build photos --out built --overwrite")
        (photos / "red/0.png").write_bytes(encode_png((200, 9, 9), (9, 9, 9)))
        (photos / "new.png").write_bytes(encode_png((9, 200, 200)))
        (photos / "blue/0.png").unlink()
        (photos / os.fsdecode(b"\xff.png")).touch()
        report = cli.run_json("sync built --dry-run")
        assert (report["added"], report["unchanged"], "new.png" in served) == (["new.png"], 7, False)
        result = cli("sync built photos")
        assert result.out.startswith("added\tnew.png\nupdated\tred/0.png\nremoved\tblue/0.png\nskipped\t")
        assert result.err == "1 added, 1 updated, 1 removed, 7 unchanged, 1 skipped.\n"
        assert served.search(served.embed(photos / "new.png"))[0].id == "new.png"
        assert server.client.get("/pictures/new.png").status_code == 200
        assert (served.get("red/0.png").metadata["price"], len(served)) == (5, 10)
    Path("empty").mkdir()
    assert "--force" in cli.expect_error("sync built empty")


def test_the_landmark_workflow(cli):
    write_model("model.onnx")
    (write_images(Path("photos")) / "query.png").write_bytes(encode_png((250, 20, 10), (20, 10, 230)))
    truth = {
        "imlist": ["red/0", "green/0", "blue/0", "blue/1"],
        "qimlist": ["query"],
        "gnd": [{"easy": [2], "hard": [3], "junk": [], "bbx": [32, 0, 64, 32]}],
    }
    Path("gnd.json").write_text(json.dumps(truth))
    flags = "--truth gnd.json --model model.onnx"
    report = cli.run_json(f"evaluate photos {flags}")
    assert {name: scores["map"] for name, scores in report["baseline"].items()} == {
        "easy": 1,
        "medium": 1,
        "hard": 1,
    }
    cli(f"embed photos --out a.mat {flags}")
    saved = scipy.io.loadmat("a.mat")
    assert (saved["X"].shape, saved["Q"].shape) == ((3, 4), (3, 1))
    assert cli.run_json("evaluate a.mat --truth gnd.json")["baseline"] == report["baseline"]


def test_facets(cli):
    assert cli("facets shop shelf --limit 2").out == "80\t0\n80\t1\n"
    Gallery.open("shop").patch(IDS[:2], {"label": "a\tb"})
    reply = cli.run_json("facets shop label --filter", json.dumps({"$id": {"in": IDS[:3]}}))
    assert reply == {"values": [{"value": "a\tb", "count": 2}, {"value": "g0", "count": 1}]}
    assert cli("facets shop label").out.endswith("6\tg0\n2\ta\\tb\n")
    assert "did you mean 'label'" in cli.expect_error("facets shop lable")
    assert "not JSON" in cli.expect_error("facets shop label --filter=")


def test_backup_compact_and_verify(cli):
    Gallery.open("shop").delete(IDS[:5])
    assert cli.run_json("backup shop --out copy") == {"out": "copy"}
    assert cli.run_json("compact shop --if-due")["pending_changes"] == 5
    assert cli.run_json("compact shop").items() >= {"size": 235, "pending_changes": 0}.items()
    assert cli.run_json("info copy")["size"] == 235
    assert cli.run_json("verify copy") == {"sound": True}
    (path,) = Path("copy").glob("data-*/vectors.npy")
    path.write_bytes(path.read_bytes()[:-1])
    for command in (
        "verify",
        "info",
        "compact",
        "serve --port 0",
        "search --id x",
        "backup --out b",
        "evaluate",
    ):
        assert str(path) in cli.expect_error(command, "copy")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build vectors.npy", "--out"),
        ("build --out a", "--dimension"),
        ("build missing.npy --out a", "missing.npy does not exist"),
        ("build vectors.npy --out shop", "--overwrite"),
        ("build vectors.npy --out .", "other files"),
        ("build vectors.npy --out ids.txt/a", "ids.txt"),
        ("build queries.npy --out a --ids ids.txt", "240 ids for 12 vectors"),
        ("build vectors.npy --out a --metric cos", "cosine"),
        ("build vectors.npy --out a --index Best", "Best"),
        ("build vectors.npy --out a --k1 0", "k1 is 0"),
        ("build vectors.npy --out a --shards 0", "shards is 0"),
        ("build vectors.npy --out a --image-size big", "big"),
        ("build shop --out a --ids ids.txt", "leave out --ids"),
        ("build --out a --dimension 99999999999999999999", "32768"),
        ("info shop --metric l2", "built already"),
        ("info shop --k1 3", "built already"),
        ("verify nothing", "no gallery at nothing"),
        ("compact vectors.npy", "no gallery at"),
        ("backup shop --out shop --overwrite", "shop"),
        ("embed . --out a.txt", ".mat or .npz"),
        ("embed nothing --out a.npz", "nothing"),
        ("rebuild", "No such command"),
    ],
)
def test_errors(cli, line, cause):
    assert cause in cli.expect_error(line)
    assert not Path("a").exists()


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinit"), (1e39, "float32"), (0, "zero")]
)
def test_an_invalid_row_is_named(cli, value, cause):
    np.save("bad.npy", np.insert(VECTORS.astype(float), 17, value, 0))
    line = cli.expect_error("build bad.npy --out a")
    assert "row 17" in line and cause in line


def test_a_terminal_shows_progress_beside_clean_json(cli):
    controller, terminal = pty.openpty()
    command, env = (
        [*COMMAND, "build", "vectors.npy", "--out", "built", "--json"],
        make_environment({"TERM": "xterm"}),
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env) as process:
        os.close(terminal)
        output = b""
        with suppress(OSError):
            while chunk := os.read(controller, 4096):
                output += chunk
        os.close(controller)
        assert json.load(process.stdout)["size"] == 240
    assert b"%" in output


def test_alias_carries_writes_over_or_needs_discard_writes(cli):
    cli("backup shop --out shop-2")
    assert cli.run_json("alias shop live") == {"alias": "live", "gallery": "shop"}
    live = Gallery.open("live", auto_compact=False)
    first_id, second_id = (item.id for item in live.page(limit=2).items)
    live.delete(first_id)
    cli("alias shop-2 live")
    assert first_id not in Gallery.open("shop-2", auto_compact=False)
    live.delete(second_id)
    live.compact()
    assert "--discard-writes" in cli.expect_error("alias shop live")
    cli("alias shop live --discard-writes")
    assert second_id in live
