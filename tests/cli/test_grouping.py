from dataclasses import asdict

import numpy as np

from api import shop
from nearkin import Gallery


def test_identify(cli):
    gallery = Gallery.open("shop")
    one = cli.run_json("identify shop -k 2 --false-alarm-rate 0.2 --id", shop.IDS[0])
    assert one == asdict(gallery.identify(id=shop.IDS[0], k=2, false_alarm_rate=0.2))
    many = cli.run_json("identify shop --queries queries.npy")["results"]
    assert many == [
        {"query": str(n), **asdict(gallery.identify(query))} for n, query in enumerate(shop.QUERIES)
    ]
    assert len(cli("identify shop --queries queries.npy").out.splitlines()) == 1 + len(many)

    np.save("one.npy", shop.VECTORS[8:9])
    known = cli("identify shop --vector one.npy")
    assert known.out.startswith("g1, with confidence 1.00") and "down to 0.033" in known.err
    assert cli("identify shop --vector one.npy --filter", '{"label": {"ne": "g1"}}').out.startswith("Unknown")
    assert "`identity` or `label`" in cli.expect_error("identify vectors.npy --vector one.npy")


def test_cluster(cli):
    clustering = Gallery.open("shop").cluster(resolution=0.5)
    assert cli.run_json("cluster shop --resolution 0.5") == asdict(clustering)
    result = cli("cluster vectors.npy --ids ids.txt --metadata labels.csv --resolution 0.5")
    assert result.out.splitlines() == [
        f"{number}\t{id}" for number, ids in enumerate(clustering, 1) for id in ids
    ]
    assert f"BCubed F {clustering.scores.bcubed.f:.1%}" in result.err
    assert "resolution" in cli.expect_error("cluster shop --resolution 0")


def test_duplicates(cli):
    assert cli.run_json("duplicates shop") == {"clusters": [], "files": {}}
    Gallery.open("shop").put(["a\tcopy"], shop.VECTORS[:1] + 0.001)
    assert cli.run_json("duplicates shop")["clusters"] == [[shop.IDS[0], "a\tcopy"]]
    assert cli("duplicates shop").out == f"1\t{shop.IDS[0]}\n1\ta\\tcopy\n"
