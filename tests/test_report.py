import pickle
from dataclasses import replace

from gpugbm import WorkerLostError
from gpugbm.job import RankSummary
from gpugbm.report import Recovery, join_summaries

SUMMARIES = {
    "tcp://a:1": RankSummary("cuda (H100)", 1200, {"bin": 0.5, "grow": 1.0}, 40, 2_500_000),
    "tcp://<b>:2": RankSummary("cpu (2 threads)", 34, {"bin": 0.25, "grow": 2}, 40, 2_500_000),
}
REPORT = replace(
    join_summaries(SUMMARIES, "host", ["a note"]),
    recoveries=(Recovery("tcp://c:3", "it died", 7, 1.5, dropped_rows=1000),),
)


def test_a_report_prints_as_a_table():
    assert str(REPORT).splitlines() == [
        "worker       device            rows",
        "tcp://a:1    cuda (H100)      1,200",
        "tcp://<b>:2  cpu (2 threads)     34",
        "all                           1,234",
        "transport: host (40 calls, 2.5 MB)",
        "seconds: bin 0.50, grow 2.00",
        "recovery: lost tcp://c:3 at round 7 (it died); it cost 1.5 s, and 1,000 rows",
        "note: a note",
    ]
    assert "tcp://&lt;b&gt;:2" in REPORT._repr_html_()


def test_a_report_and_a_lost_worker_survive_pickling():
    assert pickle.loads(pickle.dumps(REPORT)) == REPORT
    error = pickle.loads(pickle.dumps(WorkerLostError("gone", "tcp://c:3", None)))
    assert (str(error), error.worker, error.booster) == ("gone", "tcp://c:3", None)
