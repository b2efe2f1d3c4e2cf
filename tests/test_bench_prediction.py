import json

from bench import prediction


def test_every_kind_of_container_is_timed_and_recorded(tmp_path, capsys):
    path, names = tmp_path / "prediction.json", ["missing", "categories", "sparse"]
    prediction.main(["-c", *names, "-s", "0.01", "-r", "1", "-o", str(path)])
    records = json.loads(path.read_text())["cases"]
    assert list(records) == names
    for record in records.values():
        assert record["batch_seconds"]["gpugbm"] > 0
        assert {"gpugbm", "predict", "predict_proba"} <= record["row_seconds"].keys()
    assert "one row" in capsys.readouterr().out
