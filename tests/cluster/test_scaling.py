"""When more workers pay, and when a wait is reported and given up, by a given clock."""

import pytest

from gpugbm.callbacks.progress_bar import log_event
from gpugbm.cluster import scaling, waits
from gpugbm.cluster.events import EventLog
from gpugbm.cluster.placement import Placement
from gpugbm.job import Job
from gpugbm.params import Params


@pytest.fixture
def now(monkeypatch):
    clock = [0.0]
    for module in (scaling, waits):
        monkeypatch.setattr(module, "monotonic", lambda: clock[0])
    return clock


def paced(now, n_rounds, round_seconds=1.0, later_seconds=0.0, **params):
    """An attempt that took 4 s to reach its first round."""
    pace = scaling.Pace(Job(Params(**params)), later_seconds=later_seconds)
    now[0] += 4
    for done in range(1, n_rounds + 1):
        pace.add_round(done)
        now[0] += round_seconds
    return pace


def test_newcomers_pay_if_they_save_more_than_a_restart_takes(now):
    # After 11 rounds, a restart takes 4 s and a tenth of 10 s.
    assert not paced(now, 11, n_estimators=20).pays(0.5)
    assert paced(now, 11, n_estimators=22).pays(0.5)
    assert paced(now, 11, n_estimators=20, later_seconds=2).pays(0.5)
    assert not paced(now, 1, n_estimators=10**6).pays(0.5)  # no round has been timed


def test_a_fit_that_may_stop_early_is_taken_to_be_half_done(now):
    endless = {"n_estimators": 10**6, "early_stopping_rounds": 3}
    assert not paced(now, 6, **endless).pays(0.5)
    assert paced(now, 12, **endless).pays(0.5)


def test_adaptive_scaling_is_asked_only_for_workers_that_would_have_enough_to_do(now):
    assert paced(now, 11, n_estimators=61).n_useful_workers(2, 100) == 10
    assert paced(now, 11, n_estimators=61).n_useful_workers(2, 6) == 6
    assert paced(now, 11, n_estimators=12).n_useful_workers(2, 100) == 2
    assert paced(now, 1000, 0.001, n_estimators=10**6).n_useful_workers(2, 100) == 2
    assert paced(now, 1, n_estimators=61).n_useful_workers(2, 100) is None


def test_the_saving_is_that_of_the_fullest_worker():
    assert Placement([10] * 12, ["a"] * 12).share_saved_by(["b", "c", "d"]) == 0.75
    assert Placement([90, 10], ["a", "b"]).share_saved_by(["c"]) == 0
    assert Placement([1] * 72, [*"abcdefgh"] * 9).share_saved_by(["i"]) == pytest.approx(1 / 9)


def test_a_wait_is_reported_ever_more_rarely_and_then_given_up(now):
    log = EventLog(lambda *_: None, log_event)
    timer = waits.Waits(log, timeout=60, wait_timeout=100)
    with pytest.raises(TimeoutError, match=r"100 s for a bus\. Walk, or raise"):
        for now[0] in range(101):
            timer.limit("stop", "a bus", "Walk")
    assert [event["message"].split()[2] for event in log.events] == ["5", "20", "80"]


def test_neither_progress_nor_a_stopped_client_uses_a_deadline_up(now):
    timer = waits.Waits(EventLog(lambda *_: None, log_event), timeout=60, wait_timeout=100)
    for now[0] in range(500):
        timer.limit("stop", "a bus", "Walk", progress=now[0] // 50)
    now[0] += 10**6
    assert timer.time("stop", "a bus", progress=9) == 49 + 5
