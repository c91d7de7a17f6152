"""How the settings that a caller requests merge with a gallery's defaults."""

import subprocess
import sys

import numpy as np
import pytest

import reference
from nearkin import Gallery, Rerank
from nearkin.errors import InputError
from nearkin.rerank.methods import METHODS
from nearkin.rerank.settings import merge_defaults, resolve_method

VECTORS = reference.make_clustered_vectors(400)[0]
BUILT = {
    "method": "gallery",
    "k1": 12,
    "k2": 5,
    "lambda": 0.3,
    "similarity": "cosine",
    "feedback": 2,
    "guard": 0.2,
}
DEFAULTS = [
    BUILT,
    BUILT | {"lambda": 1.0},
    BUILT | {"smooth": 2, "expand": "superglobal", "pool": 50, "neighbours": 3, "beta": 0.5},
    BUILT | {"method": "pool", "pool": 50},
    BUILT | {"method": "alpha_qe", "neighbours": 2, "alpha": 1.0},
]
OTHER_VALUES = {
    "k1": 9,
    "k2": 2,
    "lambda": 0.5,
    "similarity": "jaccard",
    "feedback": 1,
    "guard": 0.1,
    "smooth": 1,
}
OTHER_VALUES |= {"keep_nearest": True, "cameras": True, "pool": 7, "neighbours": 4, "alpha": 2.0, "beta": 1.0}


@pytest.mark.parametrize("defaults", DEFAULTS)
@pytest.mark.parametrize("method", METHODS)
def test_naming_a_setting_changes_only_that_setting(method, defaults):
    before = resolve_method(Rerank(method), defaults).to_json()
    for name in before.keys() | METHODS[method].get_optional_steps():
        if name in before:
            assert (
                resolve_method(Rerank(**{"method": method, name: before[name]}), defaults).to_json() == before
            )
        if name in OTHER_VALUES:
            after = resolve_method(Rerank(method, **{name: OTHER_VALUES[name]}), defaults)
            expected = METHODS[method].model_validate(before | {name: OTHER_VALUES[name]})
            assert after == expected, name


@pytest.mark.parametrize("defaults", DEFAULTS)
@pytest.mark.parametrize("method", METHODS)
def test_resolving_twice_changes_nothing(method, defaults):
    once = resolve_method(Rerank(method), defaults)
    for others in DEFAULTS:
        assert resolve_method(Rerank.parse(once.to_json()), others) == once
        assert resolve_method(Rerank(), merge_defaults(once.to_json(), others)) == once


@pytest.mark.parametrize("defaults", DEFAULTS[:3])
def test_all_three_of_the_papers_settings_give_its_steps(defaults):
    requested = {"k1": 12, "k2": 5, "lambda": 0.3}
    assert resolve_method(Rerank(**requested), defaults).to_json() == {"method": "gallery", **requested}
    assert resolve_method(Rerank(**requested, feedback=1), defaults).to_json() == {
        "method": "gallery",
        **requested,
        "feedback": 1,
    }


def test_sending_a_default_moves_no_hit():
    gallery = Gallery.build(VECTORS)
    hits = gallery.search_batch(VECTORS[:40] + 0.3)
    for name, value in gallery.info().rerank.items():
        assert gallery.search_batch(VECTORS[:40] + 0.3, rerank={name: value}) == hits
    assert gallery.search_batch(VECTORS[:40] + 0.3, rerank=gallery.info().rerank) == hits


@pytest.mark.parametrize(
    ("rerank_value", "message"),
    [
        ({"method": "pool", "feedback": 2}, "feedback belongs to gallery, and the method is pool"),
        ({"method": "alpha_qe", "expand": "superglobal"}, "expand belongs to gallery and pool"),
        ({"method": "best"}, "method is 'best'; it should be 'none', 'gallery'"),
        ({"k1": 2.5}, "k1 is 2.5"),
        ({"k1": True}, "k1 is True"),
        ({"lambda": np.nan}, "lambda is nan"),
        ({"cameras": True}, "built without cameras"),
        (7, "give a method's name or a mapping"),
    ],
)
def test_bad_settings(rerank_value, message):
    with pytest.raises(InputError, match=message):
        Gallery.build(VECTORS[:40]).search(id="0", rerank=rerank_value)


def test_methods_that_share_a_setting_declare_it_identically():
    declared = {}
    for method in METHODS.values():
        for name, field in method.model_fields.items():
            declaration = field.annotation, field.metadata, field.description
            assert declared.setdefault(name, declaration) == declaration, name


def test_request_models_load_without_numba_or_faiss():
    code = """
import importlib, pkgutil, sys, nearkin.models
for module in pkgutil.iter_modules(nearkin.models.__path__, "nearkin.models."):
    importlib.import_module(module.name)
print(*{"numba", "faiss", "nearkin.rerank.methods"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "nearkin.rerank.methods"
    ]
