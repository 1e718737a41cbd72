import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_core.errors import TooLargeError
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.runtime.message_buffer import MessageBuffer


@given(st.lists(st.binary(max_size=20), max_size=5), st.integers(0, 120))
def test_message_equals_its_chunks_for_any_size_hint(chunks, size_hint):
    message = MessageBuffer(size_hint)
    for chunk in chunks:
        message.add(chunk)
    assert message.to_bytes() == b"".join(chunks)


def test_oversized_message_is_rejected_with_or_without_a_size_hint():
    with pytest.raises(TooLargeError):
        MessageBuffer(2**62)
    message = MessageBuffer()
    message.add(bytes(MAX_MESSAGE_BYTES))
    with pytest.raises(TooLargeError):
        message.add(b" ")
