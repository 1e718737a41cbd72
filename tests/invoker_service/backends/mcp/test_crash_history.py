"""The attribution of crashes to calls, on a fake clock."""

from itertools import count
from random import Random

import pytest

from invoker_service.backends.mcp.crash_history import CrashHistory


class Scenario:
    def __init__(self):
        self.now, ticks = 0, count()
        self.history = CrashHistory(lambda: self.now + next(ticks) * 1e-9)

    def record_crash(self, **ages):
        self.history.record_crash(ages, "exited with status 1", "")

    def get_quarantine_seconds(self, key):
        return round(max(0, self.history.culprits[key].quarantine_end - self.now))


@pytest.fixture
def scenario():
    return Scenario()


def test_a_long_call_is_not_blamed_for_the_crashes_of_unrepeatable_calls(scenario):
    for index in range(5):
        scenario.record_crash(long=10, **{f"bad{index}": 0.01})

    assert not scenario.history.culprits


def test_finding_the_culprit_clears_the_other_suspects(scenario):
    scenario.record_crash(valid=1, bad=0.01)
    assert scenario.history.get_priority("bad") > scenario.history.get_priority("valid")

    scenario.record_crash(bad=3)

    assert list(scenario.history.culprits) == ["bad"]
    assert not scenario.history.get_isolation_seconds("valid")


def test_the_last_remaining_suspect_need_not_be_alone_in_its_second_crash(scenario):
    scenario.record_crash(valid=1, bad=20)
    scenario.history.record_response("valid")

    scenario.record_crash(other=0.1, bad=20)

    assert list(scenario.history.culprits) == ["bad"]


def test_quarantine_grows_with_each_crash_and_is_short_until_another_call_succeeds(scenario):
    scenario.record_crash(bad=0)
    scenario.record_crash(bad=0)
    assert scenario.get_quarantine_seconds("bad") == 5

    for expected_seconds in (30, 60, 120, 240, 300, 300):
        scenario.history.record_response("valid")
        assert scenario.get_quarantine_seconds("bad") == expected_seconds
        scenario.now += expected_seconds
        scenario.record_crash(bad=0)

    scenario.history.record_response("bad")
    assert scenario.history.is_empty()


def test_records_are_bounded_and_expire(scenario):
    for index in range(2000):
        scenario.record_crash(**{f"bad{index // 2}": 0})
    scenario.record_crash(suspect=0)
    assert len(scenario.history.culprits) == 256

    scenario.now += 601

    assert scenario.history.is_empty()


@pytest.mark.parametrize("seed", range(5))
def test_only_the_culprit_is_blamed_when_suspects_are_sent_in_any_order(seed):
    random = Random(seed)
    for _ in range(20):
        scenario, crash_delay = Scenario(), random.choice([0.001, 0.05, 0.5, 3])
        history = scenario.history
        latencies = {f"valid{i}": random.expovariate(0.5) for i in range(random.randrange(40))}
        ages = {key: random.uniform(0, latency) for key, latency in latencies.items()}
        scenario.record_crash(**ages, bad=crash_delay)
        for _ in range(10):
            now, send_times = 0, {}
            for key in random.sample([*latencies, "bad"], len(latencies) + 1):
                send_times[key] = now
                now += history.get_isolation_seconds(key)
            crashed_at = send_times["bad"] + crash_delay * random.uniform(0.8, 1.5)
            ages = {key: crashed_at - at for key, at in send_times.items() if at < crashed_at}
            for key in [key for key in latencies if ages.get(key, 0) > latencies[key]]:
                history.record_response(key)
                del ages[key], latencies[key]
            scenario.record_crash(**ages)

        assert history.culprits.keys() <= {"bad"}


@pytest.mark.parametrize(("age", "expected_seconds"), [(3, 6.1), (8, 10), (12, 4), (500, 4)])
def test_a_long_running_suspect_does_not_delay_other_calls_until_it_ends(
    scenario, age, expected_seconds
):
    scenario.record_crash(long=age)

    assert scenario.history.get_isolation_seconds("long") == pytest.approx(expected_seconds)
