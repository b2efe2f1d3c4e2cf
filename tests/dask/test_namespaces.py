"""A fit on real processes, each on a host of its own, while the cable between its workers is cut.

The test starts this file again as a program, in the namespaces. That writes down what it saw.
"""

import json
import logging
import sys
from pathlib import Path

import pytest

from gpugbm import DaskGBMRegressor, GBMRegressor
from tests.dask.clusters import SMALL, chunked, fingerprint, make_rows, warm_up
from tests.dask.namespaces import (
    ADDRESSES,
    WORKERS,
    cluster_on_hosts,
    find_namespace_problem,
    run_isolated,
)

X, y = make_rows()
ROUNDS_BEFORE_CUT = 3


def test_a_link_that_is_cut_and_comes_back_leaves_the_model_as_it_is(tmp_path):
    if problem := find_namespace_problem():
        pytest.skip(f"no network namespaces: {problem}")
    expected = fingerprint(GBMRegressor(**SMALL).fit(X, y))  # It also compiles for the workers.
    run_isolated(__name__, tmp_path)
    seen = json.loads((tmp_path / "seen.json").read_text())

    assert seen["fingerprint"] == expected
    hosts = [address.rpartition(":")[0] for address in sorted(seen["workers"])]
    assert hosts == [f"tls://{ADDRESSES[host]}" for host in WORKERS]
    (event,) = [event for event in seen["events"] if event["kind"] not in ("phase", "wait")]
    assert (event["kind"], event["round"]) == ("reconnection", ROUNDS_BEFORE_CUT)
    assert all(address in event["message"] for address in seen["workers"])


def fit_through_a_cut(folder):
    """The ranks wait for a callback, and the fit for its log. So neither step can come late."""

    def cut(event):
        if event.round + 1 == ROUNDS_BEFORE_CUT:
            network.cut(*WORKERS)

    def plug_once_noticed(record):
        if "waited for each other" in record.getMessage():
            network.plug(*WORKERS)
        return True

    logging.getLogger("gpugbm").addFilter(plug_once_noticed)
    with cluster_on_hosts(folder) as (client, network):
        client.run(warm_up)
        model = DaskGBMRegressor(**SMALL, timeout=5, callbacks=[cut]).fit(*chunked(500, X, y))
    workers = [worker.address for worker in model.report_.workers]
    seen = {"fingerprint": fingerprint(model), "workers": workers, "events": model.report_.events}
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    fit_through_a_cut(Path(sys.argv[1]))
