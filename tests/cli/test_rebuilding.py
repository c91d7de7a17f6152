"""Building from a gallery and exporting one, from the command line."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from api.shop import IDS, QUERIES, VECTORS, write_images, write_model
from nearkin import Gallery
from nearkin.sample import get_sample_directory
from read_only_guard import assert_only_read

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "moving.md"


def test_a_build_stores_the_method_and_settings_as_the_default(cli):
    rerank = cli.run_json("build vectors.npy --out a --rerank pool --pool 30 --k1 8")["rerank"]
    assert (rerank["method"], rerank["pool"], rerank["k1"]) == ("pool", 30, 8)
    gallery = Gallery.open("a")
    assert gallery.search(QUERIES[0]) == gallery.search(QUERIES[0], rerank={"method": "pool", "pool": 30})
    assert gallery.search(QUERIES[0]) != gallery.search(QUERIES[0], rerank="gallery")
    assert cli.run_json("compact a")["rerank"] == rerank
    assert cli.run_json("build --dimension 4 --out b --rerank none")["rerank"]["method"] == "none"
    assert "cannot be a gallery's default" in cli.expect_error("build vectors.npy --out c --rerank joint")
    assert "feedback belongs to gallery" in cli.expect_error(
        "build vectors.npy --out c --rerank pool --feedback 2"
    )
    assert not Path("c").exists()


def test_naming_one_setting_in_a_rebuild_changes_only_that(cli):
    before = cli.run_json("build vectors.npy --out a")["rerank"]
    assert cli.run_json("build a --out a --lambda 0.55")["rerank"] == before | {"lambda": 0.55}


def test_writes_are_kept_or_discarded_only_on_request(cli):
    cli("backup shop --out copy")
    Gallery.open("shop").delete(IDS[0])
    assert "--discard-writes" in cli.expect_error("build vectors.npy --out shop --overwrite")
    assert "--discard-writes" in cli.expect_error("backup copy --out shop --overwrite")
    assert cli.run_json("build shop --out shop --index HNSW8")["size"] == len(IDS) - 1
    cli("backup copy --out shop --discard-writes")
    Gallery.open("shop").delete(IDS[:2])
    assert cli.run_json("build vectors.npy --out shop --discard-writes")["size"] == len(IDS)


def test_the_sample_becomes_a_gallery_that_takes_writes(cli):
    with assert_only_read(get_sample_directory()):
        assert "cannot be changed" in cli.expect_error(
            "build --out", get_sample_directory(), get_sample_directory()
        )
        info = cli.run_json("build --out copy", get_sample_directory())
    copy, sample = Gallery.open("copy"), Gallery.open(get_sample_directory())
    assert info["pictures"] and copy.source_queries.ids == sample.source_queries.ids
    assert copy.delete(next(copy.items()).id) == 1


def test_preprocessing_flags_alone_keep_the_gallery_s_model(cli):
    write_images(Path("photos"))
    cli("build photos --out a --metric l2 --mean 0 --std 1 --model", write_model(Path("model.onnx")))
    cli("build a --out b --std 0.5")
    for old, new in zip(*(Gallery.open(name).items(vectors=True) for name in "ab"), strict=True):
        assert (new.id, new.metadata) == (old.id, old.metadata)
        assert new.vector == pytest.approx(2 * old.vector, abs=1e-5)


def test_an_image_directory_that_holds_its_gallery_is_read_again_until_that_takes_writes(cli):
    photos, line = write_images(Path("photos")), "build photos --out photos --overwrite --model model.onnx"
    write_model(Path("model.onnx"))
    (orphaned_generation := photos / f"data-{'0' * 16}").mkdir()
    np.save(orphaned_generation / "vectors.npy", VECTORS)
    (photos / "manifest.json.new").touch()
    size = cli.run_json(line)["size"]
    (photos / "copy.png").write_bytes(next(photos.rglob("*.png")).read_bytes())
    assert cli.run_json(line)["size"] == size + 1
    Gallery.open(photos).delete("copy.png")
    assert cli.run_json(line)["size"] == size
    assert cli.run_json(line, "--discard-writes")["size"] == size + 1


def test_export(cli):
    assert cli.run_json("export shop --out items.npz") == {"out": "items.npz", "items": len(IDS)}
    assert "--overwrite" in cli.expect_error("export shop --out items.npz")
    assert "is not JSON" in cli.expect_error("export shop --out some.jsonl --filter {")
    assert "there is no gallery" in cli.expect_error("export nowhere --out some.jsonl")
    result = cli("export shop --out some.jsonl --filter", json.dumps({"$id": {"in": IDS[:2]}}))
    assert (result.out, result.err) == ("", "Wrote 2 items to some.jsonl.\n")

    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[-1], namespace)
    unit_vectors = (VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)).astype(np.float32)
    assert [namespace["ids"][row] for row in namespace["index"].search(unit_vectors, 1)[1][:, 0]] == IDS
