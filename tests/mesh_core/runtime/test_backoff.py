from hypothesis import given
from hypothesis import strategies as st

from mesh_core.runtime.backoff import compute_backoff


def test_delay_doubles_up_to_the_maximum():
    assert [compute_backoff(index, 0.5, 3) for index in range(5)] == [0.5, 1, 2, 3, 3]


@given(st.integers(0, 10**6), st.floats(0.001, 100), st.floats(0.001, 1000))
def test_delay_never_decreases_or_overflows(index, initial, maximum):
    delay = compute_backoff(index, initial, maximum)
    assert min(initial, maximum) <= delay <= compute_backoff(index + 1, initial, maximum) <= maximum
