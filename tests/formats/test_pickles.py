import collections
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal, assert_equal

from nearkin.errors import InputError, LimitError
from nearkin.formats.pickles import read_pickle

KEYS = st.integers() | st.text() | st.tuples(st.integers(), st.binary())
PLAIN = st.recursive(
    KEYS | st.none() | st.booleans() | st.floats() | st.sets(KEYS) | st.frozensets(KEYS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)
DTYPES = hnp.integer_dtypes() | hnp.floating_dtypes() | hnp.boolean_dtypes() | hnp.unicode_string_dtypes()


class Call:
    """Pickles as a call, and a state for its result."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@given(value=PLAIN, protocol=st.integers(0, 5))
def test_plain_data_round_trips(tmp_path_factory, value, protocol):
    (path := tmp_path_factory.mktemp("pickle") / "a.pkl").write_bytes(pickle.dumps(value, protocol))
    assert_equal(read_pickle(path), value)


@given(array=hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0)), protocol=st.integers(0, 5))
def test_arrays_round_trip(tmp_path_factory, array, protocol):
    forms = [array, array.T, array.swapaxes(0, 1) if array.ndim > 1 else array, array.T.astype(object)]
    (path := tmp_path_factory.mktemp("pickle") / "a.pkl").write_bytes(pickle.dumps(forms, protocol))
    for actual, form in zip(read_pickle(path), forms, strict=True):
        assert_array_equal(actual.astype(array.dtype), form.astype(array.dtype), strict=True)


@pytest.mark.parametrize("protocol", range(6))
def test_scalars_and_mappings(write_file, protocol):
    scalars = [np.float32(1.5), np.int64(-3), np.str_("é"), np.str_(""), np.True_, 1j]
    mappings = [collections.OrderedDict(a=1), collections.defaultdict(list, b=[np.int8(2)])]
    actual = read_pickle(write_file("a.pkl", pickle.dumps([scalars, mappings, bytearray(b"ab")], protocol)))
    assert actual == [scalars, mappings, b"ab"]
    assert list(map(type, actual[0])) == list(map(type, scalars))


def test_python_2_with_numpy_1(write_file):
    content = (
        b"(dp0\nS'ok'\np1\ncnumpy.core.multiarray\n_reconstruct\np2\n(cnumpy\nndarray\np3\n(I0\ntS'b'\ntR"
        b"(I1\n(L2L\ntcnumpy\ndtype\n(S'i2'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\n"
        b"S'\\xff\\x00\\x02\\x00'\ntbs."
    )
    assert read_pickle(write_file("a.pkl", content))["ok"].tolist() == [255, 2]


def test_nothing_is_called(write_file, tmp_path):
    marker = tmp_path / "marker"
    for call in (Call(open, (str(marker), "w")), Call(np.save, (str(marker), 1)), Call(eval, ("1",))):
        with pytest.raises(InputError, match=r"a\.pkl asks for .*plain data"):
            read_pickle(write_file("a.pkl", pickle.dumps({"gnd": call})))
    assert [path.name for path in tmp_path.iterdir()] == ["a.pkl"]


def make_array_call(shape, dtype, content):
    function, arguments, _ = np.zeros(1).__reduce__()
    return Call(function, arguments, (1, shape, dtype, False, content))


@pytest.mark.parametrize(
    "value",
    [
        make_array_call((1,), np.dtype(object), b"A" * 8),
        make_array_call((9,), np.dtype(object), [1]),
        make_array_call((1 << 40,), np.dtype("f8"), b""),
        make_array_call((1,), np.dtype([("a", object)]), b"A" * 8),
        make_array_call((1,), np.dtype("U1"), b"\xff" * 4),
        Call(np.ndarray, ((1,), np.dtype(object), b"A" * 8)),
        Call(np.float64(1).__reduce__()[0], (np.dtype(object), b"A" * 8)),
        Call(bytearray, (1 << 40,)),
        [dict],
    ],
)
def test_crafted_state_is_rejected(write_file, value):
    with pytest.raises(InputError, match=r"a\.pkl"):
        read_pickle(write_file("a.pkl", pickle.dumps(value)))


def test_flags_of_a_type_are_ignored(write_file):
    dtype = Call(np.dtype, ("i8", False, True), (3, "<", None, None, None, -1, -1, 63))
    array = read_pickle(write_file("a.pkl", pickle.dumps(make_array_call((1,), dtype, bytes(8)))))
    assert (array.tolist(), array.dtype.hasobject) == ([0], False)


def test_nesting_and_repeats_are_limited(write_file):
    loop, doubled = [], [0]
    loop.append(loop)
    for _ in range(20):
        doubled = [doubled] * 10
    nested = [[]]
    for _ in range(40):
        nested.append([nested[-1]])
    for value in (loop, doubled, nested, ["a" * 100_000] * 100_000):
        with pytest.raises(LimitError):
            read_pickle(write_file("a.pkl", pickle.dumps(value)))
    with pytest.raises(InputError, match="key is too large"):
        read_pickle(write_file("a.pkl", b"})" + pickle.TUPLE1 * 100_000 + b"Ns."))


def test_published_files(data):
    paths = sorted(data.glob("*/*.pkl"))
    assert paths
    for path in paths:
        assert read_pickle(path) == pickle.loads(path.read_bytes())
