import copy
import dataclasses
import datetime
import json
import pickle
from pathlib import Path

import fsspec
import numpy as np
import pytest

from gpugbm import Booster
from gpugbm.data.schema import Schema
from gpugbm.model import model_file
from gpugbm.model.fit_record import FitRecord
from gpugbm.model.tree import LEAF, Tree
from tests.forests import AWKWARD, coded_schema, random_booster, random_rows

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def rich_booster(**fields):
    names = ("", 'a "b"\n', "$x$ <i>", "größe 🌳", "\ud800")
    defaults = {"link": "softmax", "outputs": 3, "classes": ["a", "b", "c"], "best_iteration": 1}
    options = {
        "schema": coded_schema(names=names),
        "values": AWKWARD,
        "rounds": 3,
        "seed": 4,
    } | defaults
    return random_booster(**options | fields)


def reloaded(booster, path):
    booster.save(path)
    return Booster.load(path)


@pytest.mark.parametrize("way", ["file", "pickle"])
def test_a_model_comes_back_to_the_bit(path, way):
    booster = rich_booster()
    again = reloaded(booster, path) if way == "file" else pickle.loads(pickle.dumps(booster))
    assert (again._model.schema, again._model.objective, again._model.link.name) == (
        booster._model.schema,
        "squared_error",
        "softmax",
    )
    assert (again.best_iteration, again.fingerprint) == (1, booster.fingerprint)
    assert again._model.base_score.tobytes() == booster._model.base_score.tobytes()
    for ours, theirs in zip(booster._model.trees, again._model.trees, strict=True):
        for field in dataclasses.fields(Tree)[:-1]:
            assert getattr(ours, field.name).tobytes() == getattr(theirs, field.name).tobytes()
        np.testing.assert_equal(ours.categories, theirs.categories)


@pytest.mark.parametrize("setting", [None, 0.5, [0.1, 0.9], {"distribution": "normal", "scale": 1}])
def test_an_objectives_setting_comes_back(path, setting):
    booster = random_booster(objective="quantile", objective_setting=setting)
    assert reloaded(booster, path)._model.objective_setting == setting


def test_the_file_is_strict_json_and_outlives_reformatting(path):
    booster = rich_booster()
    booster.save(str(path))
    assert '"-inf"' in path.read_text("ascii")
    document = json.loads(path.read_bytes(), parse_constant=pytest.fail)
    path.write_text(json.dumps(document, indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert Booster.load(path).fingerprint == booster.fingerprint


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["no", "jä\n"]),
        np.array(["1", "nan\0"], object),
        np.array([False, True]),
        np.array([-3, 7], np.int8),
        np.array([0, 2**64 - 1], np.uint64),
        np.array([0.1, 2], np.float32),
        np.array([-0.0, np.inf]),
        np.array([b"a", b"\xff\0b"]),
        np.array([b"a", b"\0"], object),
        np.array([True, 10**30], object),
        np.array(["2020-01-01", "2021-01-01T00:00:00.000000001"], "M8[ns]"),
        np.array([1, 90], "m8[15m]"),
        np.array([datetime.date(2020, 1, 1), datetime.datetime(2021, 1, 1, tzinfo=datetime.UTC)]),
    ],
    ids=lambda classes: classes.dtype.str,
)
def test_labels_come_back_as_they_were(path, classes):
    booster = random_booster(link="logistic", classes=classes, rounds=0)
    again = reloaded(booster, path)
    assert again.classes.dtype == classes.dtype
    assert list(map(repr, again.classes)) == list(map(repr, classes))
    assert again.fingerprint == booster.fingerprint


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    random_booster().save(path)
    before = path.read_bytes()
    with pytest.raises(TypeError, match="its type is complex"):
        random_booster(classes=[1j, 2j]).save(path)

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space left"):
        rich_booster().save(path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_saving_again_keeps_a_link_and_the_permissions(path):
    random_booster().save(path)
    path.chmod(0o600)
    link = path.with_name("latest.json")
    link.symlink_to(path)
    rich_booster().save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert Booster.load(path).n_outputs == 3


def test_a_url_serves_as_the_path(tmp_path):
    url, files = f"memory://{tmp_path.name}/model.json", fsspec.filesystem("memory")
    for booster in (random_booster(), rich_booster()):
        assert reloaded(booster, url).fingerprint == booster.fingerprint
    assert files.ls(tmp_path.name, detail=False) == [f"/{tmp_path.name}/model.json"]
    files.rm(tmp_path.name, recursive=True)
    with pytest.raises(FileNotFoundError):
        Booster.load(url)


@pytest.mark.parametrize("name", ["m?.json", "m*.json", "run[1]/m.json"])
def test_a_url_is_not_a_pattern(tmp_path, name):
    files, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    files.pipe_file(f"{folder}/m1.json", b"other")
    assert reloaded(rich_booster(), f"memory:/{folder}/{name}").n_outputs == 3
    assert set(files.find(folder)) == {f"{folder}/m1.json", f"{folder}/{name}"}
    assert files.cat_file(f"{folder}/m1.json") == b"other"


def test_a_folder_is_refused(tmp_path):
    random_booster().save(f"memory://{tmp_path.name}/model.json")
    for folder in (tmp_path, f"memory://{tmp_path.name}"):
        with pytest.raises(IsADirectoryError, match="is a folder"):
            random_booster().save(folder)


def test_a_local_name_is_neither_a_pattern_nor_a_chain_of_urls(tmp_path):
    path = tmp_path / "a::b[1]*.json"
    assert reloaded(rich_booster(), path).n_outputs == 3
    assert list(tmp_path.iterdir()) == [path]


def test_a_loaded_model_tells_its_labels_and_columns(path):
    booster = reloaded(rich_booster(schema=coded_schema(names=tuple("vwxyz"))), path)
    assert (booster.classes.tolist(), booster.feature_names) == (list("abc"), tuple("vwxyz"))
    with pytest.raises(ValueError, match="read-only"):
        booster.classes[0] = "z"
    plain = random_booster()
    assert (plain.classes, plain.feature_names) == (None, None)


def test_the_constructor_points_to_load():
    for call in (Booster, lambda: Booster("model.json"), lambda: Booster(model_file="model.json")):
        with pytest.raises(TypeError, match=r"Booster\.load"):
            call()


def test_a_missing_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        random_booster().save(path / "model.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no JSON"),
        (pickle.dumps([1]), "no JSON"),
        (b"[" * 100_000, "no JSON"),
        (b"[1]", "not a gpugbm model"),
        (b'{"learner": {}, "version": [3, 2, 0]}', "not a gpugbm model"),
        (b'{"format": "gpugbm", "version": 3}', "version 3.*Upgrade"),
        (b'{"format": "gpugbm", "version": "1"}', "damaged"),
        (b'{"format": "gpugbm", "version": 1}', "checksum"),
    ],
    ids=range(8),
)
def test_foreign_and_newer_files_are_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"model\.json.*{message}"):
        Booster.load(path)


def test_damaged_bytes_are_never_read_as_another_model(path):
    booster = random_booster(rounds=1, depth=2)
    booster.save(path)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for place in range(0, len(content) - 1, 3):
        flipped = bytearray(content)
        flipped[place] ^= 1 << rng.integers(8)
        for damaged in (content[:place], flipped):
            path.write_bytes(damaged)
            try:
                again = Booster.load(path)
            except ValueError:
                continue
            assert again.__getstate__() == booster.__getstate__()  # a float's spare last digit


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


def test_a_document_with_any_wrong_entry_is_refused_or_safe():
    schema = Schema(3, ("a", "b", "c"), {1: (0, 1, 2)})
    record = FitRecord("classification", {"max_depth": 2}, "digest", {"valid": {"auc": [0.5]}}, 0.1)
    fields = {"classes": [0, 1], "best_iteration": 0, "record": record}
    booster = random_booster(4, schema=schema, rounds=1, depth=2, **fields)
    assert booster._model.trees[0].categories
    good, X, n_refused = model_file.to_document(booster._model), random_rows(schema, 30), 0
    for *parents, last in list(places_in(good))[1:]:
        for wrong in (None, -2, -1, 0, 1, 3, 2**31, 10**400, 0.5, True, "nan", "x", [], {}, ...):
            holder = document = copy.deepcopy(good)
            for key in parents:
                holder = holder[key]
            holder[last] = wrong
            if wrong is ...:
                del holder[last]
            try:
                model = Booster(model_file.from_document(document))
            except ValueError:
                n_refused += 1
                continue
            for tree in model._model.trees:
                splits = np.flatnonzero(tree.feature != LEAF)
                assert set(tree.feature[splits]) <= {0, 1, 2}
                assert all(node < tree.left[node] < len(tree.left) - 1 for node in splits)
                assert tree.categories.keys() <= set(splits)
                assert (tree.feature[model.apply(X)] == LEAF).all()
    assert n_refused > 500


def test_a_cycle_is_refused_although_its_children_are_in_order():
    document = model_file.to_document(random_booster(rounds=1, depth=1)._model)
    document["trees"][0] |= {"feature": [LEAF, 0, LEAF], "left": [LEAF, 1, LEAF]}
    with pytest.raises(ValueError, match="in tree 0, the nodes do not form a tree"):
        model_file.from_document(document)


def with_first_tree(booster, **changes):
    return rich_booster(
        trees=[dataclasses.replace(booster._model.trees[0], **changes), *booster._model.trees[1:]]
    )


def test_the_fingerprint_changes_with_all_that_decides_a_prediction():
    booster = rich_booster()
    tree, trees = booster._model.trees[0], booster._model.trees
    assert tree.categories
    variants = [
        booster,
        rich_booster(link="identity"),
        rich_booster(base_score=np.nextafter(booster._model.base_score, 9)),
        rich_booster(best_iteration=0),
        rich_booster(classes=["a", "b", "d"]),
        rich_booster(classes=[b"a", b"b", b"c"]),
        rich_booster(trees=trees[::-1]),
        rich_booster(trees=trees[:6]),
        rich_booster(trees=trees, schema=Schema(5, None, {1: (1, 2, 3, 4), 3: tuple(range(150))})),
        with_first_tree(booster, value=np.nextafter(tree.value, 9)),
        with_first_tree(booster, threshold=np.nextafter(tree.threshold, 9)),
        with_first_tree(booster, missing_left=~tree.missing_left),
        with_first_tree(booster, feature=np.where(tree.feature > 0, 0, tree.feature)),
        with_first_tree(booster, categories={k: v[1:] for k, v in tree.categories.items()}),
    ]
    assert len({variant.fingerprint for variant in variants}) == len(variants)


def test_the_fingerprint_ignores_the_rest():
    booster = rich_booster()
    tree = booster._model.trees[0]
    for same in (
        rich_booster(schema=coded_schema()),
        rich_booster(objective="custom"),
        rich_booster(objective="huber", objective_setting=2.0),
        rich_booster(classes=np.array(["a", "b", "c"], object)),
        with_first_tree(booster, gain=tree.gain + 1, count=tree.count * 2, cover=tree.cover * 2),
        with_first_tree(booster, value=np.where(tree.feature == LEAF, tree.value, 0)),
    ):
        assert same.fingerprint == booster.fingerprint
    assert (
        rich_booster(best_iteration=2).fingerprint == rich_booster(best_iteration=None).fingerprint
    )


@pytest.mark.parametrize(
    "spellings",
    [
        [
            [0, 1],
            [-0.0, 1.0],
            [False, True],
            np.array([0, 1], np.uint8),
            np.array([0, 1.0], object),
        ],
        [np.array(["2020", "2021"], "M8[Y]"), np.array(["2020", "2021"], "M8[ns]")],
    ],
)
def test_equal_labels_give_one_fingerprint(spellings):
    assert len({random_booster(classes=classes).fingerprint for classes in spellings}) == 1


def test_version_1_still_opens_and_predicts_the_same():
    pd = pytest.importorskip("pandas")
    expected = json.loads((SAMPLES / "version-1.expected.json").read_text())
    frame = pd.DataFrame(expected["rows"]).astype({"seen": "M8[ms]", "waited": "m8[s]"})
    path = SAMPLES / "version-1.json"
    for booster in (Booster.load(path), pickle.loads(path.with_suffix(".pickle").read_bytes())):
        assert booster.predict(frame).tolist() == expected["probabilities"]
        assert booster.classes.tolist() == expected["classes"]
        assert booster.fingerprint == expected["fingerprint"]
    assert json.loads(path.read_text())["version"] == 1 <= model_file.VERSION


class TaggedBooster(Booster):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.tag = "mine"


def test_a_subclass_loads_and_unpickles_through_its_constructor(tmp_path):
    booster = random_booster()
    booster.save(tmp_path / "model.json")
    again = pickle.loads(pickle.dumps(TaggedBooster.load(tmp_path / "model.json")))
    assert (again.tag, again.fingerprint) == ("mine", booster.fingerprint)
