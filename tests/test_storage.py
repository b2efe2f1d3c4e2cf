"""Saving twice under one name, on stores whose rename does not overwrite."""

from itertools import count

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from gpugbm import Booster, GBMRegressor, storage
from tests import stores

X = np.random.default_rng(0).normal(size=(50, 2))


@pytest.fixture(params=[stores.webhdfs, stores.dbfs, stores.smb])
def store(request, monkeypatch):
    return stores.serve(request.param, monkeypatch)


def write(folder, content):
    storage.write(*storage.locate(f"{folder}/file"), content)


def read(folder):
    files, path = storage.locate(f"{folder}/file")
    files.invalidate_cache()  # as in another process
    return storage.read(files, path)


def test_each_save_replaces_the_last_and_leaves_nothing_else(store):
    server, folder = store
    with pytest.raises(FileNotFoundError, match="model"):
        Booster.load(f"{folder}/model.json")
    for n_rounds in (1, 2, 3):
        booster = GBMRegressor(n_estimators=n_rounds, device="cpu").fit(X, X[:, 0]).booster_
        booster.save(f"{folder}/model.json")
        assert Booster.load(f"{folder}/model.json").fingerprint == booster.fingerprint
        assert list(server.files) == [f"{stores.FOLDER}/model.json"]


@pytest.mark.filterwarnings("error")
def test_a_fit_resumes_from_its_latest_checkpoint_even_if_that_was_set_aside(store):
    server, folder = store
    stops = [2, 4]

    def interrupt(event):
        if stops and event.round == stops[0]:
            del stops[0]
            raise KeyboardInterrupt

    model = GBMRegressor(n_estimators=6, device="cpu", checkpoint_dir=folder, callbacks=[interrupt])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, X[:, 0])
    [path] = server.files
    server.rename(path, path + storage.SET_ASIDE)
    storage.locate(folder)[0].invalidate_cache()
    assert Booster.load(folder).n_rounds == 4
    assert model.fit(X, X[:, 0]).report_.notes[0].startswith("resumed after 4 rounds")
    assert (Booster.load(folder).n_rounds, list(server.files)) == (6, [path])


@pytest.mark.parametrize("fault", ["error", "Ctrl-C", "refusal", "crash"])
def test_a_fault_at_any_step_leaves_the_new_file_or_an_error_and_the_old(store, fault):
    server, folder = store
    outcomes = set()
    for failing_step in range(8):
        server.before_change = lambda *change: False
        write(folder, b"old")
        assert len([path for path in server.files if not path.endswith(".tmp")]) == 1
        steps = count()

        def fail(*change, steps=steps, failing_step=failing_step):
            step = next(steps)
            if step == failing_step or (fault == "crash" and step > failing_step):
                if fault == "refusal":
                    return True
                raise KeyboardInterrupt if fault == "Ctrl-C" else ConnectionError
            return False

        server.before_change = fail
        try:
            write(folder, b"new")
            outcomes.add(("saved", read(folder)))
        except (OSError, KeyboardInterrupt):
            outcomes.add(("raised", read(folder)))
        # Only a crash leaves the old file under another name.
        assert fault == "crash" or f"{stores.FOLDER}/file" in server.files
    assert next(steps) <= failing_step  # Every step has had its turn.
    assert outcomes - {("raised", b"new")} == {("saved", b"new"), ("raised", b"old")}


def test_a_first_save_that_is_refused_raises(store):
    server, folder = store
    server.before_change = lambda verb, *paths: verb == "rename"
    with pytest.raises(OSError):
        write(folder, b"new")
    assert not server.files


def test_a_copy_that_silently_does_not_overwrite(tmp_path, monkeypatch):
    copy = MemoryFileSystem.cp_file
    monkeypatch.setattr(
        MemoryFileSystem,
        "cp_file",
        lambda self, *paths: self.exists(paths[1]) or copy(self, *paths),
    )
    for content in (b"old", b"new"):
        write(f"memory://{tmp_path.name}", content)
    assert fsspec.filesystem("memory").cat(f"/{tmp_path.name}/*") == {
        f"/{tmp_path.name}/file": b"new"
    }


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_in_the_url_does_not_keep_the_old_file(tmp_path, cache):
    for folder in (f"{cache}::memory://{tmp_path.name}", f"{cache}::file://{tmp_path}"):
        for content in (b"old", b"new"):
            write(folder, content)
            assert read(folder) == content
