"""The manual's examples run, and its reference says what the signatures say."""

import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpugbm

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
# A block that cannot run here says what it needs on the line before: <!-- needs: a GPU -->
EXAMPLE = re.compile(r"^(<!-- needs: .+ -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)
ESTIMATORS = [name for name in gpugbm.__all__ if "GBM" in name and name != "GBMSearchCV"]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def run(arguments, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MPLBACKEND": "agg"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(read(page))], ids=lambda page: page.name
)
def test_a_pages_examples_run_from_top_to_bottom(page, tmp_path, monkeypatch, local_mlflow):
    blocks = EXAMPLE.findall(read(page))
    for _, code in blocks:
        compile(code, page.name, "exec")
    script = "\n".join(code for needs, code in blocks if not needs)
    if "Client(" in script:  # it may leave its cluster running
        run(["-c", script], tmp_path)
    else:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("MPLBACKEND", "agg")
        exec(compile(script, page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", read(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_source_files_that_the_manual_and_the_code_name_exist():
    folders = ("bench", "examples", "gpu_check", "gpugbm", "kernels", "tests")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    paths = [path.as_posix() for path in files if path.suffix in (".py", ".cu")]
    for page in [*PAGES, *map(Path, paths)]:
        for named in re.findall(r"`([\w/]+\.(?:py|cu))`", read(page)):
            assert any(path.endswith(f"/{named}") for path in paths), f"{page} names {named}"


@pytest.mark.parametrize("name", gpugbm.__all__)
def test_a_docstring_names_each_argument(name):
    public = getattr(gpugbm, name)
    functions = [method for _, method in own_methods(public)] if inspect.isclass(public) else []
    for function in {"WorkerLostError": [], "Booster": functions}.get(name, [public, *functions]):
        section = inspect.getdoc(function).partition("Parameters\n---")[2]
        listed = re.findall(r"^(\w+(?:, \w+)*)(?: :|$)", section, re.MULTILINE)
        arguments = set(inspect.signature(function).parameters) - {"self"}
        assert arguments <= set(", ".join(listed).split(", ")), function


@pytest.mark.parametrize(
    "name", ["GBMRegressor", "GBMClassifier", "GBMSearchCV", "Dataset", "Metric"]
)
def test_a_docstrings_examples_are_true(name):
    runner = doctest.DocTestRunner()
    examples = doctest.DocTestParser().get_doctest(getattr(gpugbm, name).__doc__, {}, name, None, 0)
    failed, attempted = runner.run(examples)
    assert attempted and not failed


@pytest.mark.usefixtures("two_emulated_gpus")
def test_the_demo_finds_matching_fingerprints(device, tmp_path):
    printed = run([ROOT / "examples" / "demo.py", "--rows", "2000", "--trees", "3"], tmp_path)
    assert len(re.findall(rf"^tcp://\S+ +{device.kind}", printed, re.MULTILINE)) >= 1
    on_cluster, local = re.findall(r"^Fingerprint.* (\w+)$", printed, re.MULTILINE)
    assert on_cluster == local


def spelled(value):
    return repr(value).replace("'", '"')


def test_the_reference_lists_each_parameter_with_its_defaults():
    defaults = {}
    for name in ESTIMATORS:
        for parameter in inspect.signature(getattr(gpugbm, name)).parameters.values():
            defaults.setdefault(parameter.name, set()).add(spelled(parameter.default))
    tables = read("docs/parameters.md").partition("## Methods")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", tables, re.MULTILINE)
    assert {name: set(re.findall("`(.*?)`", cell)) for name, cell in rows} == defaults


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def own_methods(cls):
    """Those that scikit-learn documents aside."""
    for name, member in inspect.getmembers(cls, callable):
        if not re.fullmatch(r"_.*|[gs]et_.*", name):
            yield name, member


@pytest.mark.parametrize("name", gpugbm.__all__)
def test_the_reference_has_each_public_name_and_signature(name):
    page, public = read("docs/parameters.md"), getattr(gpugbm, name)
    if name in ("WorkerLostError", "Booster", *ESTIMATORS):
        callables = [] if issubclass(public, Exception) else own_methods(public)
        assert f"`{name}`" in page
    else:
        callables = [(name, public)]
    expected = [f"{method}{plain_signature(function)}`" for method, function in callables]
    assert [signature for signature in expected if signature not in page] == []
