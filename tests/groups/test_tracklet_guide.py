"""The code of docs/guides/tracklets.md runs, and does what the guide says."""

import re
from pathlib import Path

import numpy as np

from groups.synthetic_identities import make_blobs

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "tracklets.md"


def test_the_guide_names_merges_and_splits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    store, name, identify, review, patch, split = re.findall(
        r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL
    )
    vectors, people = make_blobs([20, 16, 8, 8, 8], 512, 0.6)
    tracklets = [np.split(vectors[people == person], np.sum(people == person) // 4) for person in range(5)]
    namespace = {"frames": tracklets[0].pop()}
    tracklets[1].pop()
    exec(store, namespace)
    for person, runs in enumerate(tracklets):
        for number, frames in enumerate(runs):
            namespace["store_tracklet"](f"{person}-{number}", frames)
    exec(name + identify + review, namespace)
    assert namespace["result"].identity == "visitor-1"
    assert capsys.readouterr().out.count("someone new") == 3
    exec(patch + split, namespace)
    assert [{id[0] for id in ids} for ids in namespace["parts"]] == [{"0"}, {"1"}]
