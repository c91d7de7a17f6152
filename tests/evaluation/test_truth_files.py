import io
import json
import pickle
import shutil
from itertools import pairwise

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from nearkin.errors import InputError, LimitError, NearkinError
from nearkin.evaluation.external_rankings import read_ranking
from nearkin.evaluation.inputs import parse_options
from nearkin.evaluation.truth_files import read_truth

GND = {
    "imlist": ["a", "b", "c", "d"],
    "qimlist": ["q", "r"],
    "gnd": [
        {"easy": [0], "hard": [3, 1], "junk": [], "bbx": [1, 2, 30.5, 40]},
        {"easy": [], "hard": [2], "junk": [0], "bbx": [0, 0, 5, 5]},
    ],
}
JUDGED = {"q": {"a": 1, "b": 2, "d": 2}, "r": {"a": 0, "c": 2}}


def get_grades(truth):
    judgments = truth.judgments
    pairs = [(truth.ids[item], grade) for item, grade in zip(judgments.items, judgments.grades, strict=True)]
    bounds = pairwise(judgments.offsets)
    return {
        id: dict(pairs[start:stop]) for id, (start, stop) in zip(judgments.query_ids, bounds, strict=True)
    }


def save_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def as_mat(gnd):
    entries = np.empty(len(gnd["gnd"]), [(key, object) for key in gnd["gnd"][0]])
    for index, entry in enumerate(gnd["gnd"]):
        entries[index] = tuple(np.array(value, float) + (key != "bbx") for key, value in entry.items())
    names = {key: np.array(gnd[key], object) for key in ("imlist", "qimlist")}
    scipy.io.savemat(file := io.BytesIO(), {"gnd": entries, **names})
    return file.getvalue()


WITH_ARRAYS = {
    "imlist": np.array(GND["imlist"]),
    "qimlist": tuple(GND["qimlist"]),
    "gnd": [{key: np.array(value) for key, value in entry.items()} for entry in GND["gnd"]],
}
FILES = {
    "lists.pkl": pickle.dumps(GND),
    "arrays.PKL": pickle.dumps(WITH_ARRAYS, protocol=2),
    "gnd.json": json.dumps(GND),
    "gnd.mat": as_mat(GND),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_gnd_reads_identically(tmp_path, name):
    truth = read_truth(save_file(tmp_path, name, FILES[name]))
    assert (truth.protocol, truth.gallery_ids, truth.judgments.query_ids) == (
        "revisited",
        GND["imlist"],
        GND["qimlist"],
    )
    assert truth.judgments.boxes == [(1, 2, 30.5, 40), (0, 0, 5, 5)]
    assert get_grades(truth) == JUDGED


def test_a_mat_file_with_one_query(tmp_path):
    one = {**GND, "qimlist": ["q"], "gnd": GND["gnd"][:1]}
    assert get_grades(read_truth(save_file(tmp_path, "one.mat", as_mat(one)))) == {"q": JUDGED["q"]}


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_oxford_directory(tmp_path, packing):
    (directory := tmp_path / "gt").mkdir()
    texts = {"query": "oxc1_tower_01 1.5 2 3 4\n", "good": "tower_01\r\nb\r\n", "ok": "\nc\n", "junk": "b\nd"}
    for kind, text in texts.items():
        save_file(directory, f"tower_1_{kind}.txt", text)
    truth = read_truth(shutil.make_archive(directory, packing, tmp_path, "gt") if packing else directory)
    assert (truth.protocol, truth.judgments.image_ids, truth.judgments.boxes) == (
        "classic",
        ["tower_01"],
        [(1.5, 2, 3, 4)],
    )
    assert get_grades(truth) == {"tower_1": {"tower_01": 1, "c": 1, "b": 0, "d": 0}}


@pytest.mark.parametrize(
    ("name", "text", "protocol", "grade"),
    [
        ("qrels", "# judged\n007 0 1e5 2\n\n007 0 b 0\n007\t0\tc\t-1\n", "trec", 2),
        ("qrels.csv", "007,0,1e5,2\n,,,\n", "trec", 2),
        ("beir.tsv", "query-id\tcorpus-id\tscore\n007\t1e5\t2\n", "trec", 2),
        ("beir.csv", "Query Id,Corpus Id,Score\n007,1e5,2\n", "trec", 2),
        ("qrels.json", '{"007": {"1e5": 2, "b": 0}}', "trec", 2),
        ("lists.json", '{"007": ["1e5"]}', "classic", 1),
        ("named.json", '{"007": {"good": ["1e5"], "junk": []}}', "classic", 1),
        ("solution.csv", "Solution\n\nID;Images;USAGE\n007;1e5 ;public\n", "landmarks", 1),
    ],
)
def test_lists_by_name(tmp_path, name, text, protocol, grade):
    truth = read_truth(save_file(tmp_path, name, text))
    assert (truth.protocol, get_grades(truth)) == (protocol, {"007": {"1e5": grade}})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "id,label\n007,01\n1e5,1\nc,\n"),
        ("t.txt", "My labels\n\nFilename\tNote\tClass\n007\tx\t01\n\n1e5\ty\t1\nc\tz\tN/A\n"),
        ("t.json", '{"007": "01", "1e5": 1, "c": null}'),
        ("t.json", '[{"id": "007", "label": "01"}, {"id": "1e5", "label": 1.0}, {"id": "c"}]'),
        ("t.json", '{"007": {"label": "01"}, "1e5": {"label": 1}, "c": {"label": null}}'),
        ("t.json", '{"id": ["007", "1e5", "c"], "label": ["01", 1, null]}'),
        ("t.jsonl", '{"id": "007", "label": "01"}\n{"id": "1e5", "label": 1}\n{"id": "c"}\n'),
    ],
)
def test_label_tables(tmp_path, name, text):
    truth = read_truth(save_file(tmp_path, name, text))
    assert (truth.protocol, *truth.id_columns.values(), truth.labels) == (
        "labels",
        ["007", "1e5", "c"],
        ["01", "1", ""],
    )


def test_columns_suggest_reid_and_the_protocol_overrides(tmp_path):
    path = save_file(tmp_path, "t.csv", "id,pid,camid,label\na,-1.0,1,x\nb,2.0,3,y\n")
    truth = read_truth(path)
    assert (truth.protocol, truth.labels, truth.cameras) == (
        "reid",
        ["-1", "2.0"],
        ["1", "3"],
    )
    truth = read_truth(path, parse_options({"protocol": "labels"}))
    assert (truth.protocol, truth.labels) == ("labels", ["x", "y"])


def dump_gnd(**entry):
    return pickle.dumps({"imlist": ["a", "b"], "gnd": [entry]})


@pytest.mark.parametrize(
    ("name", "content", "protocol", "message"),
    [
        ("t.pkl", "<!DOCTYPE html><html></html>", None, "HTML page"),
        ("t.pkl", "version https://git-lfs.github.com/spec/v1\n", None, "Git LFS"),
        ("t.pkl", pickle.dumps({"X": 1}), None, "not ground truth: it holds x"),
        ("t.pkl", dump_gnd(ok=[2]), None, "holds 2; .* from 0 to 1"),
        ("t.pkl", dump_gnd(ok=[-1]), None, "holds -1"),
        ("t.pkl", dump_gnd(ok=[0.5]), None, "holds 0.5"),
        ("t.pkl", dump_gnd(ok=[[0], [1, 0]]), None, "other than numbers"),
        ("t.pkl", dump_gnd(ok=["z"]), None, "'z', which is not in its imlist"),
        ("t.pkl", dump_gnd(ok=[0], bbx=[1, 2]), None, "four finite numbers"),
        ("t.pkl", dump_gnd(ok=[], junk=[0]), None, "no positive"),
        ("t.pkl", dump_gnd(ok=[0]), "revisited", "needs easy and hard"),
        ("t.pkl", dump_gnd(ok=[0]), "market", "needs a table with identity and camera"),
        ("t.pkl", dump_gnd(ok=[0]), "oxford", "choose one of revisited"),
        ("t.json", json.dumps({**GND, "qimlist": ["q"]}), None, "1 names in qimlist and 2"),
        ("t.json", "{", None, "not valid JSON"),
        ("t.csv", "id,label\na,1\na,2\n", None, "'a' twice"),
        ("t.csv", "picture,label\na,1\n", None, "needs id with label"),
        ("t.csv", "a.jpg,cat\n", None, "header has id and label"),
        ("t.csv", "id,images,Usage\na,b,Secret\n", None, "Public, Private or Ignored"),
        ("qrels", "1 0 a yes\n", None, "relevance 'yes'"),
        ("qrels", "1 0 a 1\n1 0 a 0\n", None, "in two ways"),
    ],
)
def test_bad_ground_truth_names_the_cause(tmp_path, name, content, protocol, message):
    with pytest.raises(InputError, match=message):
        read_truth(save_file(tmp_path, name, content), parse_options({"protocol": protocol}))


def test_a_pickle_that_repeats_one_long_list_is_rejected(tmp_path):
    entry = {"ok": list(range(20_000))}
    with pytest.raises(LimitError):
        read_truth(save_file(tmp_path, "t.pkl", pickle.dumps([entry] * 20_000)))


KEYS = st.sampled_from(
    ["gnd", "imlist", "qimlist", "qidx", "easy", "ok", "junk", "bbx", "id", "label", "images"]
)
PLAIN = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.text("a1 ", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)
WORDS = st.sampled_from(["id", "images", "label", "usage", "1", "a", "nan", "Q0", '"', ",", " ", "\t", "\n"])


def assert_read_or_rejected(read, path):
    try:
        assert read(path).source == path.name
    except NearkinError as error:
        assert "\n" not in str(error)


@given(PLAIN, st.dictionaries(KEYS, PLAIN), st.lists(WORDS).map("".join))
def test_odd_files_are_read_or_rejected_in_one_line(tmp_path_factory, content, entry, text):
    directory = tmp_path_factory.mktemp("odd")
    for value in (content, {"gnd": [entry], **entry}):
        assert_read_or_rejected(read_truth, save_file(directory, "t.pkl", pickle.dumps(value)))
        assert_read_or_rejected(read_truth, save_file(directory, "t.json", json.dumps(value)))
    for read in (read_truth, read_ranking):
        assert_read_or_rejected(read, save_file(directory, "t.txt", text))


def test_official_pickle_and_mat_agree(data):
    actual, expected = (read_truth(data / f"revisited/gnd_roxford5k.{suffix}") for suffix in ("pkl", "mat"))
    assert get_grades(actual) == get_grades(expected)
    assert (actual.gallery_ids, actual.judgments.query_ids) == (
        expected.gallery_ids,
        expected.judgments.query_ids,
    )
    assert np.allclose(actual.judgments.boxes, expected.judgments.boxes)


def test_official_oxford_pickle_and_directory_agree(data):
    pickled, text = read_truth(data / "oxford5k/gnd_oxford5k.pkl"), read_truth(data / "oxford5k/truth")
    assert (pickled.judgments.query_ids, pickled.judgments.boxes) == (
        text.judgments.image_ids,
        text.judgments.boxes,
    )
    assert list(get_grades(pickled).values()) == list(get_grades(text).values())
