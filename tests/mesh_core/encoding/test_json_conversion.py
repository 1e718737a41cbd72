import enum
import functools
import json
import math
from collections import OrderedDict
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from unittest.mock import Mock

import msgspec
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_core.encoding import jsonio
from mesh_core.encoding.json_conversion import CycleError, check_nesting, convert_value
from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_DEPTH
from mesh_core.model.outcome import JsonResult, McpResult, NativeResult
from mesh_core.model.result_values import is_error_value, may_report_error, to_plain_value
from mesh_core.secrets.redaction import redact_secrets


@dataclass
class Record:
    score: Any


class Model(pydantic.BaseModel):
    typed: float = 0.0
    untyped: Any = None


class Tagged(msgspec.Struct, tag="tagged", rename="camel", frozen=True):
    raw_score: Any


class Bound(enum.Enum):
    UPPER = math.inf


def nest_lists(depth, leaf=1):
    return functools.reduce(lambda inner, _: [inner], range(depth), leaf)


@pytest.mark.parametrize(
    ("value", "expected", "change"),
    [
        (math.nan, None, "NaN was replaced with null at $"),
        ({"a": [1.0, -math.inf]}, {"a": [1.0, None]}, "-Infinity was replaced with null at $.a[1]"),
        (np.array([[1, np.nan]]), [[1.0, None]], "NaN was replaced with null at $[0][1]"),
        ([np.float32("inf")], [None], "Infinity was replaced with null at $[0]"),
        ([np.float64("nan")], [None], "NaN was replaced with null at $[0]"),
        (np.longdouble("nan"), None, "NaN was replaced with null at $"),
        (Record((math.nan,)), {"score": [None]}, "NaN was replaced with null at $.score[0]"),
        (Model(typed=math.nan), {"typed": None, "untyped": None}, "null at $.typed"),
        (Model(untyped=[math.nan]), {"typed": 0.0, "untyped": [None]}, "null at $.untyped[0]"),
        (Tagged(math.nan), {"type": "tagged", "rawScore": None}, "null at $.raw_score"),
        (OrderedDict(a=Decimal("NaN")), {"a": None}, "NaN was replaced with null at $.a"),
        ([Bound.UPPER], [None], "Infinity was replaced with null at $[0]"),
        ([math.nan] * 8, [None] * 8, "at $[0], $[1], $[2], $[3], $[4] and 3 more"),
        ({"png": b"a"}, {"png": "YQ=="}, "bytes were encoded as a base64 string at $.png"),
        ({1: "a", "1": "b"}, {"1": "b"}, "lost all but one value at $"),
        (["a\ud83d"], ["a\ufffd"], "invalid Unicode was replaced with U+FFFD at $[0]"),
    ],
    ids=ascii,
)
def test_a_lossy_change_is_described_with_its_path(value, expected, change):
    text, [description] = jsonio.encode_value(value)
    assert json.loads(text) == expected
    assert description.endswith(change)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([None, "NaN", 1e308, 1e308], [None, "NaN", 1e308, 1e308]),
        ({True: 1, None: 2, 3: 4}, {"true": 1, "null": 2, "3": 4}),
        (np.array(["2020-01-02"], "datetime64[ns]"), ["2020-01-02T00:00:00.000000000"]),
        ([Decimal("1.10"), {"b", "a"}], ["1.10", ["a", "b"]]),
        ([[1]] * 2, [[1], [1]]),
        (nest_lists(MAX_DEPTH), nest_lists(MAX_DEPTH)),
    ],
    ids=range(6),
)
def test_lossless_conversion_has_no_warning(value, expected):
    text, changes = jsonio.encode_value(value)
    assert (json.loads(text), changes) == (expected, [])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


@given(VALUES)
def test_a_value_is_unchanged_or_has_a_warning(value):
    text, changes = jsonio.encode_value(value)
    assert (json.loads(text) == value) != bool(changes)
    assert text == jsonio.encode(convert_value(value)[0]) == jsonio.encode(value)


def build_cycles():
    items, mapping, record, array = [], {}, Record(None), np.empty(1, object)
    items += [items, items]
    mapping["self"] = (mapping,)
    record.score = [record]
    array[0] = array
    return [items, mapping, record, array]


@pytest.mark.parametrize("value", build_cycles(), ids=lambda value: type(value).__name__)
def test_cycle_is_rejected(value):
    for encode in (jsonio.encode_value, jsonio.encode_exact, jsonio.encode_sorted):
        with pytest.raises((CycleError, ValueError), match="contains itself"):
            encode(value)


def test_non_terminating_conversion_is_rejected():
    with pytest.raises(TypeError, match="Mock is not JSON serializable"):
        jsonio.encode_value(Mock())


def test_excessive_depth_and_exponential_sharing_are_rejected():
    binary_tree = functools.reduce(lambda inner, _: [inner, inner], range(100), "secret")
    for value in (nest_lists(MAX_DEPTH + 1), nest_lists(100_000), binary_tree):
        for function in (jsonio.encode_value, check_nesting):
            with pytest.raises(TooLargeError):
                function(value)
    check_nesting(nest_lists(MAX_DEPTH, math.nan))
    assert (
        functools.reduce(list.__getitem__, [1] * 100, redact_secrets(binary_tree, ["secret"]))
        == "***"
    )


def test_cycle_does_not_expose_a_redacted_secret():
    error = {"error": "the secret"}
    error["self"] = error
    assert redact_secrets(error, ["secret"]) == {"error": "the ***", "self": "..."}


def test_nan_and_null_never_share_a_cache_key():
    assert jsonio.encode_sorted({"a": None})
    with pytest.raises(ValueError, match=r"NaN .* at \$\.a"):
        jsonio.encode_sorted({"a": math.nan})


def build_results(value):
    text = value if isinstance(value, str) else json.dumps(value)
    content = {"content": [{"type": "text", "text": text}]}
    return [
        NativeResult(value),
        JsonResult(json.dumps(value).encode()),
        JsonResult(json.dumps({"status": "success", "data": value}).encode()),
        McpResult(json.dumps(content).encode()),
        McpResult(json.dumps({"structuredContent": {"result": value}}).encode()),
        McpResult(json.dumps({"structuredContent": {"result": text}}).encode()),
    ]


@pytest.mark.parametrize(
    ("value", "is_failure", "is_cacheable"),
    [
        ([{"error": "429"}], False, False),
        ([{"error": "Too many requests", "status_code": 429}], False, False),
        ({"error": {"code": 429}}, True, False),
        ([{"id": 1}, {"id": 2, "error": "429"}], False, False),
        ([{"job": "a", "error": "out of memory"}], False, False),
        ({"status": 429, "error": "Too many requests"}, False, False),
        ({"ok": False}, False, False),
        ({"data": None, "errors": [{"message": "timeout"}]}, False, False),
        ([{"status": "error", "message": "429"}], False, False),
        ([{"success": False}], False, False),
        ({"results": [{"error": "429"}]}, False, False),
        ({"Response": "False", "Error": "Request limit reached"}, False, False),
        ({"errors": {"query": ["timeout"]}}, False, False),
        ("Error: 429", False, False),
        ([{"job": "a", "status": "failed"}], False, True),
        ([{"error": 0.02}], False, True),
        ([{"mean": 1.5, "error": 0.1}, {"mean": 2, "error": None}], False, True),
        ({"status": "ok", "error": None, "errors": []}, False, True),
        ("an error", False, True),
    ],
    ids=str,
)
def test_error_shapes_are_classified(value, is_failure, is_cacheable):
    assert is_error_value(value) == is_failure
    assert {not may_report_error(result) for result in build_results(value)} == {is_cacheable}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.10", "1.10"),
        ("2310009E13", "2310009E13"),
        ("0.12345678901234567890123", "0.12345678901234567890123"),
        ("3", 3),
        ("3.0", 3.0),
        ("2.5\n", 2.5),
        ("1e-07", 1e-7),
        ("1e-7", 1e-7),
        ("0.000001", 1e-6),
        ("[1.10]", [1.1]),
    ],
)
def test_mcp_text_becomes_a_number_only_without_loss(text, expected):
    result = McpResult(json.dumps({"content": [{"type": "text", "text": text}]}).encode())
    assert to_plain_value(result) == expected


def test_number_beyond_the_float_range_is_preserved():
    result = McpResult(b'{"structuredContent":{"a":1e999,"b":0.5}}')
    assert to_plain_value(result) == {"a": Decimal("1e999"), "b": 0.5}


def test_shared_rows_count_towards_the_size_limit():
    row = {"id": 1}
    assert jsonio.encode_value([row, row]) == (b'[{"id":1},{"id":1}]', [])
    with pytest.raises(TooLargeError):
        jsonio.encode_value([list(range(10_000))] * 10_000)
