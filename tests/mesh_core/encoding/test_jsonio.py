import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_core.encoding import jsonio
from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_DEPTH, MAX_MESSAGE_BYTES

SYNTAX_TEXT = st.text('[]{}"\\/abfnux\n\té', max_size=12)


@given(
    st.lists(st.tuples(st.booleans(), SYNTAX_TEXT), min_size=1, max_size=6), st.integers(120, 135)
)
def test_depth_ignores_brackets_in_strings(layers, depth):
    value = "[[[["
    for level in range(depth):
        as_list, text = layers[level % len(layers)]
        value = [text, value, text] if as_list else {text + "k": value, "": text}
    data = json.dumps(value).encode()
    if depth <= MAX_DEPTH:
        assert jsonio.decode(data) == value
    else:
        with pytest.raises(TooLargeError, match="128 levels"):
            jsonio.decode(data)


@pytest.mark.parametrize("data", [b"[" * 100_000, b" " * (MAX_MESSAGE_BYTES + 1)], ids=len)
def test_input_over_a_limit_is_rejected_before_parsing(data):
    with pytest.raises(TooLargeError):
        jsonio.decode(data)


@pytest.mark.parametrize("shift", range(5))
def test_escapes_are_parsed_at_any_block_offset(shift):
    text = b'"%b%b"' % (b"x" * shift, rb"\\\"[" * 100_000)
    assert jsonio.decode(b"[" * MAX_DEPTH + text + b"]" * MAX_DEPTH)
    with pytest.raises(TooLargeError):
        jsonio.decode(b"[%b,%b]" % (text, b"[" * MAX_DEPTH + b"]" * MAX_DEPTH))


@given(st.lists(st.tuples(SYNTAX_TEXT, st.integers(0, 70_000)), max_size=4), st.booleans())
def test_long_strings_do_not_affect_depth(texts, is_too_deep):
    strings = [text * (length // (len(text) or 1)) for text, length in texts]
    value = strings
    for level in range(1, MAX_DEPTH + is_too_deep):
        value = [*strings, value, *strings] if level % 50 == 0 else [value]
    data = json.dumps(value, ensure_ascii=False).encode()
    with pytest.raises(TooLargeError) if is_too_deep else contextlib.nullcontext():
        assert jsonio.decode(data) == value


def test_wide_document_is_within_the_depth_limit():
    assert len(jsonio.decode(json.dumps([{"a": [1]}] * 5000).encode())) == 5000


def test_numbers_round_trip_with_their_value_and_type():
    data = b"[1,1.0,9007199254740993,1180591620717411303424]"
    assert jsonio.encode(jsonio.decode(data)) == data
