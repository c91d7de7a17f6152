"""Parsing a body chunk by chunk is equivalent to parsing it in one call."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearkin import limits
from nearkin.errors import InputError
from nearkin.models.items import DeleteBody, PutBody
from nearkin.server.http import json_bodies

TEXT = st.text('a"\\[]{},: é', min_size=1, max_size=5)
VALUES = st.recursive(
    TEXT, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2)
)
ITEMS = st.fixed_dictionaries(
    {"id": TEXT, "vector": st.just([1, 2.5])},
    optional={"metadata": st.dictionaries(TEXT, VALUES, max_size=2)},
)


@pytest.fixture(scope="module", autouse=True)
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_bodies, "_CHUNK_BYTES", 100)
        yield


def get_error_message(parse, model, text):
    with pytest.raises(InputError) as caught:
        parse(model, text)
    return str(caught.value)


@given(st.lists(ITEMS, min_size=8, max_size=20), st.sampled_from([None, 1]), st.data())
def test_chunked_parsing_gives_the_same_models_and_errors(items, indent, data):
    text = json.dumps({"items": items}, indent=indent).encode()
    assert json_bodies.parse_json_incrementally(PutBody, text) == json_bodies.parse_json(PutBody, text)
    truncated_length = data.draw(st.integers(1, len(text) - 1))
    assert "not valid JSON" in get_error_message(
        json_bodies.parse_json_incrementally, PutBody, text[:truncated_length]
    )
    index = data.draw(st.integers(0, len(items) - 1))
    items[index]["id"] = 7
    text = json.dumps({"items": items}, indent=indent).encode()
    assert get_error_message(json_bodies.parse_json_incrementally, PutBody, text) == get_error_message(
        json_bodies.parse_json, PutBody, text
    )


def test_the_parser_input_is_bounded_by_the_chunk_size(monkeypatch):
    ids, sizes = [f'[{number}"' for number in range(500)], []
    parse_whole = DeleteBody.model_validate_json
    monkeypatch.setattr(
        DeleteBody, "model_validate_json", lambda text: sizes.append(len(text)) or parse_whole(text)
    )
    text = json.dumps({"ids": ids}).encode()
    assert json_bodies.parse_json_incrementally(DeleteBody, text).ids == ids
    assert max(sizes + [end - start for _, start, end in json_bodies._split_long_list(text)]) < 130


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"ids": ["a"] * (limits.BATCH + 1)}), f"at most {limits.BATCH}"),
        (json.dumps({"ids": ["a"] * 2 * limits.BATCH})[:-9], f"at most {limits.BATCH}"),
        (json.dumps({"names": ["a"] * 99}), "names is not a known field"),
        (json.dumps({"ids": ["a"] * 99, "more": 1}), "more is not a known field"),
        ('{"ids": ["%s",]}' % ("a" * 200), "not valid JSON"),
        ('{"ids": ["%s",,"b"]}' % ("a" * 200), "not valid JSON"),
        ('{"ids": ' + "[" * 10_000, "recursion limit"),
        (json.dumps(["a"] * 99), "should be an object"),
    ],
    ids=range(8),
)
def test_invalid_bodies(text, cause):
    assert cause in get_error_message(json_bodies.parse_json_incrementally, DeleteBody, text.encode())
