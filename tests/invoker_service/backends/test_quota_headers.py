import time
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from multidict import CIMultiDict

from invoker_service.backends.http import build_status_failure
from invoker_service.backends.quota_headers import parse_quota, parse_retry_after
from invoker_service.quota_status import QuotaStatus
from mesh_core.model.outcome import Fault


def parse_lines(*lines):
    return parse_quota(CIMultiDict(line.split(": ", 1) for line in lines))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (['RateLimit: "a";r=50;t=30', 'RateLimit-Policy: "a";q=100;w=60'], (50, 30, 100, 60)),
        (['RateLimit: "a";r=9;t=1', 'RateLimit: "b";r=0;t=70;pk=:YQ==:'], (0, 70)),
        (["RateLimit: a;r=0;t=1, b;r=0;t=70"], (0, 70)),
        (['RateLimit: "a";r=0;t=1', 'RateLimit-Policy: "a";q=9;qu="content-bytes"'], None),
        (["RateLimit: limit=9, remaining=5, reset=3", "RateLimit-Policy: 9;w=10"], (5, 3, 9, 10)),
        (["RateLimit-Limit: 9, 9;w=1", "RateLimit-Remaining: 5", "RateLimit-Reset: 1"], (5, 1, 9)),
        (["X-RateLimit-Remaining: 598.0", "X-RateLimit-Reset: 0.25"], (598, 0.25)),
        (["X-Rate-Limit-Remaining: 3", "X-Rate-Limit-Reset: soon"], (3,)),
        (
            ["X-RateLimit-Remaining: 0", "X-RateLimit-Reset-After: 2", "X-RateLimit-Reset: 9"],
            (0, 2),
        ),
        (["RateLimit: ;;", "X-RateLimit-Remaining: 1"], (1,)),
        (['RateLimit: "a";r=-1;t=1'], None),
        (["X-RateLimit-Remaining: -1"], None),
        (["X-RateLimit-Limit: 10"], None),
    ],
)
def test_quota_is_parsed_from_each_form(lines, expected):
    assert parse_lines(*lines) == (expected and QuotaStatus(*expected))


@pytest.mark.parametrize("skew", [0, -3600])
@pytest.mark.parametrize(
    "format_time",
    [
        int,
        lambda timestamp: int(timestamp * 1000),
        lambda timestamp: formatdate(timestamp, usegmt=True),
        lambda timestamp: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp)),
    ],
)
def test_reset_timestamp_is_relative_to_the_servers_clock(format_time, skew):
    now = time.time() + skew
    reset, date = format_time(now + 600), formatdate(now, usegmt=True)
    status = parse_lines("X-RateLimit-Remaining: 0", f"X-RateLimit-Reset: {reset}", f"Date: {date}")
    assert status.is_absolute
    assert status.reset_seconds == pytest.approx(600, abs=10)


NAMES = ["ratelimit", "ratelimit-policy", "retry-after", "date"]
NAMES += [f"x-ratelimit-{name}" for name in ("limit", "remaining", "reset")]
FRAGMENTS = [*'0-.,;=()"@: é\udc80', "a", ";r=", ";t=", ";w=", "remaining=", "9" * 15, "nan", "inf"]
VALUES = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.fixed_dictionaries({}, optional=dict.fromkeys(NAMES, VALUES)))
def test_any_headers_give_finite_values_or_none(headers):
    values = [*(parse_quota(headers) or ()), parse_retry_after(headers)]
    assert all(0 <= value < 1e15 for value in values if value is not None)


@pytest.mark.parametrize(
    ("status", "headers", "fault"),
    [
        (503, {"Retry-After": "5"}, Fault.THROTTLED),
        (503, {"Retry-After": "0"}, Fault.ENDPOINT_FAILED),
        (502, {"Retry-After": "5"}, Fault.ENDPOINT_FAILED),
        (403, {"Retry-After": "5"}, Fault.THROTTLED),
        (403, {"X-RateLimit-Remaining": "0"}, Fault.THROTTLED),
        (403, {"X-RateLimit-Remaining": "7"}, Fault.ANSWERED),
    ],
)
def test_403_and_503_are_throttling_only_if_they_ask_for_a_pause(status, headers, fault):
    failure = build_status_failure("u", status, headers)
    assert (failure.fault, failure.never_ran) == (fault, False)
    assert (failure.error_type == "ToolAuthError") == (fault is Fault.ANSWERED)
