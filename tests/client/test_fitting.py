"""Fitting a whitening locally and through a server."""

import numpy as np
import pytest

from client.conftest import KEY
from gallery.test_whitening import QUERIES, VECTORS, build_gallery, measure_first_hit_rate
from nearkin.errors import InputError


@pytest.fixture
def gallery_name(root, tmp_path):
    return build_gallery(tmp_path / "new").path.rename(root / tmp_path.name).name


def test_fit_and_reset(open_gallery, gallery_name):
    gallery = open_gallery(gallery_name)
    raw_vector = gallery.get("3").vector
    with pytest.raises(InputError, match="did you mean 'label'"):
        gallery.fit_whitening("lable")
    result = gallery.fit_whitening()
    assert result.applied and result.map_before < 0.7 < 0.95 < result.map_after
    assert gallery.info().fitted_on == "the labels in 'label'"
    assert measure_first_hit_rate(gallery) > 0.95
    gallery.put(["new"], QUERIES[:1], [{"label": 0}])
    assert gallery.search(QUERIES[0], k=1, rerank="none")[0].id == "new"
    np.testing.assert_array_equal(gallery.get("3").vector, raw_vector)
    gallery.fit_whitening(reset=True)
    assert (gallery.info().fitted_on, len(gallery)) == (None, len(VECTORS) + 1)


def test_fit_on_uploaded_ground_truth(server, gallery_name):
    truth = "id,label\n" + "".join(f"{row},{row % 40}\n" for row in range(len(VECTORS)))
    request = {"params": {"gallery": gallery_name}, "files": {"truth": ("truth.csv", truth)}}
    assert server.anonymous_client.post("/fit/truth", **request).status_code == 401
    response = server.anonymous_client.post(
        "/fit/truth", headers={"Authorization": f"Bearer {KEY}"}, **request
    )
    result = response.json()
    assert result["applied"] and result["map_before"] < 0.7 < 0.95 < result["map_after"]
