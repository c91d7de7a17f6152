"""The flags of a search by image or text."""

import pytest

from api.shop import write_model
from textures import make_texture


def test_geometric_verification_and_its_flags(cli, tmp_path, monkeypatch):
    pytest.importorskip("cv2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEARKIN_DEVICE", "mps")
    write_model(tmp_path / "model.onnx")
    (tmp_path / "images").mkdir()
    for seed in range(12):
        make_texture(seed).save(f"images/{seed}.png")
    make_texture(5).rotate(40, expand=True, fillcolor="red").save("query.png")

    assert "device mps" in cli.expect_error("build images --out plain --model model.onnx")
    info = cli.run_json("build images --out plain --model model.onnx --no-local-features --device cpu")
    assert (info["local_features"], info["text_search"]) == (False, False)
    assert "--local-features" in cli.expect_error("search plain --image query.png --geometric 5")
    assert cli.run_json("build plain --out verified --local-features")["local_features"]
    assert cli.run_json("search verified --image query.png")["hits"][0]["id"] == "5.png"
    assert cli.run_json("search verified --image query.png --geometric 0")["hits"][0]["id"] != "5.png"
    assert "inliers" in cli("search verified --image query.png --explain").out
    assert "siglip" in cli.expect_error("search verified --text cup")
    assert "no other query" in cli.expect_error("search verified --text cup --id 5.png")
