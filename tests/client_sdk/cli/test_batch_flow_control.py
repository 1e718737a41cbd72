import pytest

from mesh_core.model.outcome import Failure, Fault, JsonResult, Reason, Report, Success
from tooluniverse.cli.batch.flow_control import OutageDetector, compute_window_change

UNAVAILABLE = Failure(Reason.UNAVAILABLE, "HTTP 503", Fault.ENDPOINT_FAILED)


def build_success(**waits):
    return Success(JsonResult(b"1"), Report(waited=sum(waits.values()), **waits))


@pytest.mark.parametrize(
    ("outcome", "elapsed_seconds", "expected"),
    [
        (build_success(rate_limit_wait=0.05), 0.06, 1),
        (build_success(rate_limit_wait=3), 3.1, -1),
        (build_success(queue_wait=3), 3.1, -1),
        # The wait is short for a call of 10 s.
        (build_success(queue_wait=3), 13, 1),
        (build_success(recovery_wait=60), 60.1, 1),
        (Failure(Reason.RATE_LIMITED, "would miss the deadline"), 0, -1),
    ],
)
def test_the_window_shrinks_only_while_rows_queue(outcome, elapsed_seconds, expected):
    assert compute_window_change(outcome, elapsed_seconds) == expected


def test_an_outage_needs_both_many_failures_and_a_long_duration():
    fast_failures = OutageDetector(max_workers=32, last_response_at=0)
    assert not any(fast_failures.record_outcome(UNAVAILABLE, 60) for _ in range(10_000))
    assert fast_failures.record_outcome(UNAVAILABLE, 90)
    timeouts = OutageDetector(max_workers=32, last_response_at=0)
    assert not any(timeouts.record_outcome(UNAVAILABLE, 300) for _ in range(159))
    assert timeouts.record_outcome(UNAVAILABLE, 1500)


def test_rows_that_are_rejected_unsent_stop_the_batch_without_a_delay():
    detector = OutageDetector(max_workers=1, last_response_at=0)
    rejection = Failure(Reason.CIRCUIT_OPEN, "The circuit breaker is open.")
    assert [detector.record_outcome(rejection, 0) for _ in range(20)] == [False] * 19 + [True]


@pytest.mark.parametrize("response", [build_success(), Failure(Reason.TOOL_ERROR, "not found")])
def test_any_response_of_the_tool_ends_an_outage(response):
    detector = OutageDetector(max_workers=1, last_response_at=0)
    outcomes = [*[UNAVAILABLE] * 19, response] * 3
    assert not any(detector.record_outcome(o, 300 * i) for i, o in enumerate(outcomes))
