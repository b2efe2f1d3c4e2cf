"""Imports go one way, and nobody pays for a library that they do not use."""

import ast
import os
import subprocess
import sys
from graphlib import TopologicalSorter
from itertools import permutations
from pathlib import Path

import pytest

import gpugbm
from gpugbm.objectives.custom import CustomObjective
from gpugbm.objectives.registry import OBJECTIVES

ROOT = Path(__file__).parents[1]
# From the top down. Nothing reaches a line above its own, even by way of an unlisted module.
LAYERS = [
    ["gpugbm.dask"],
    ["gpugbm.model_selection", "gpugbm.explanation"],
    ["gpugbm.estimators"],
    ["gpugbm.cluster"],
    ["gpugbm.training", "gpugbm.callbacks"],
    ["gpugbm.booster", "gpugbm.export"],
    ["gpugbm.model"],
    ["gpugbm.metrics"],
    ["gpugbm.objectives"],
    ["gpugbm.data"],
    [f"gpugbm.{name}" for name in ("params", "fold_plan", "pruning", "collective", "backend")],
    ["gpugbm_kernels"],
]
SOURCES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (ROOT / "gpugbm", ROOT / "kernels" / "gpugbm_kernels")
    for path in package.rglob("*.py")
}


def imported_by(path):
    """Inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                yield module if module in SOURCES else node.module


# The top package only names what is public.
IMPORTS = {name: set(imported_by(path)) for name, path in SOURCES.items() if name != "gpugbm"}


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def importers_of(*packages):
    return {name for name in IMPORTS if any(within(each, *packages) for each in IMPORTS[name])}


@pytest.fixture(scope="module")
def reached():
    """For each module, all that it imports, directly or not."""
    reached = {}
    for module in TopologicalSorter(IMPORTS).static_order():  # raises on a cycle
        direct = IMPORTS.get(module, set())
        reached[module] = direct.union(*(reached[each] for each in direct))
    return reached


def test_imports_go_one_way(reached):
    for depth, layer in enumerate(LAYERS):
        above = [package for higher in LAYERS[:depth] for package in higher]
        modules = [module for module in IMPORTS if within(module, *layer)]
        assert modules, f"{layer} does not exist"
        assert not [(low, high) for low in modules for high in reached[low] if within(high, *above)]


def test_only_a_dataset_reaches_up_to_dask_by_name():
    """Any estimator takes a Dataset of Dask collections, but must load without Dask."""
    by_name = {
        name for name, path in SOURCES.items() if 'module("gpugbm.' in path.read_text("utf-8")
    }
    below_dask = {name for name in by_name if not within(name, "gpugbm.dask")}
    assert below_dask == {"gpugbm.estimators.dataset", "gpugbm.estimators.handle"}


def test_boosting_knows_nothing_of_how_users_hold_their_data(reached):
    readers = {"partition", "shard", "adapters", "per_row", "infer_schema", "tables.read"}
    readers = {f"gpugbm.data.{name}" for name in readers}
    assert readers <= reached["gpugbm.training.prepare"]
    assert not (readers | {"gpugbm.booster"}) & reached["gpugbm.training.boost"]


def test_ranks_and_the_caller_know_each_other_only_by_the_job():
    for one, other in permutations(["gpugbm.training", "gpugbm.callbacks"]):
        assert not [name for name in importers_of(one) if within(name, other)]


def test_no_module_imports_anothers_private_names():
    nodes = (node for path in SOURCES.values() for node in ast.walk(ast.parse(path.read_bytes())))
    ours = (n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("gpugbm"))
    assert not [alias.name for node in ours for alias in node.names if alias.name.startswith("_")]


def test_no_module_reaches_into_the_private_parts_of_the_model():
    def private_names(module, kind):
        nodes = ast.walk(ast.parse(SOURCES[module].read_bytes()))
        names = (getattr(node, "attr", None) or node.name for node in nodes if kind(node))
        return {name for name in names if name.startswith("_") and not name.endswith("__")}

    def is_member(node):
        return isinstance(node, ast.Attribute | ast.FunctionDef)

    def is_of_another_object(node):
        return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self"

    for owner in ("gpugbm.booster", "gpugbm.model.model"):
        private = private_names(owner, is_member)
        assert private
        others = SOURCES.keys() - {owner}
        assert not [name for name in others if private & private_names(name, is_of_another_object)]


def test_no_module_compares_an_objectives_name():
    names = {objective.name for objective in [*OBJECTIVES, CustomObjective]}
    for module, path in SOURCES.items():
        nodes = ast.walk(ast.parse(path.read_bytes()))
        tests = (node for node in nodes if isinstance(node, ast.Compare | ast.MatchValue))
        constants = {getattr(node, "value", None) for test in tests for node in ast.walk(test)}
        assert not names & constants, module


def test_kernels_know_nothing_of_the_library():
    assert not [name for name in importers_of("gpugbm") if within(name, "gpugbm_kernels")]


def test_only_the_dask_layer_knows_dask():
    importers = importers_of("dask", "distributed", "dask_cuda")
    assert importers and all(within(name, "gpugbm.dask") for name in importers)


def test_the_cluster_layer_reaches_nothing_of_dask(reached):
    modules = [module for module in IMPORTS if within(module, "gpugbm.cluster")]
    of_dask = ("dask", "distributed", "dask_cuda", "gpugbm.dask")
    assert modules
    assert not [name for module in modules for name in reached[module] if within(name, *of_dask)]


def test_the_scheduler_loads_only_the_plugin_and_its_snapshots(reached):
    ours = {name for name in reached["gpugbm.dask.scheduler_plugin"] if name.startswith("gpugbm")}
    assert ours == {
        *(f"gpugbm.dask.{name}" for name in ("fit_queue", "scheduler_requests", "snapshot")),
        "gpugbm.cluster.events",
    }
    assert not IMPORTS["gpugbm.dask"]


def test_cuda_kernels_are_reached_only_through_the_device_that_the_backend_picks():
    importers = importers_of("gpugbm_kernels.cuda")
    assert importers and all(within(name, "gpugbm_kernels.cuda") for name in importers)


@pytest.mark.parametrize(
    ("script", "unused"),
    [
        ("import gpugbm", "numba sklearn"),
        ("from gpugbm import Booster", "sklearn pandas"),
        ("from gpugbm import GBMRegressor as M; M(device='cpu').fit([[0], [1]], [0, 1])", ""),
    ],
)
def test_only_what_is_used_is_loaded(script, unused):
    never = "dask distributed cupy numba.cuda cuda matplotlib xgboost polars"
    command = [sys.executable, "-c", f"{script}; import sys; print(*sys.modules)"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = subprocess.check_output(command, env=environment, text=True).split()
    assert "gpugbm" in loaded
    assert not set(loaded) & set(f"{never} {unused}".split())


def test_each_public_name_loads_and_is_documented():
    assert all(getattr(gpugbm, name).__doc__ for name in gpugbm.__all__)
    assert not hasattr(gpugbm, "XGBRegressor")


def test_without_dask_all_that_is_listed_loads():
    script = "import sys; sys.modules['distributed'] = None; from gpugbm import *; GBMRanker"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_without_dask_its_estimators_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "gpugbm.dask.estimators", raising=False)
    with pytest.raises(ImportError, match="dask extra"):
        _ = gpugbm.DaskGBMRegressor
