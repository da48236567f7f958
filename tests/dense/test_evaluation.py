import numpy as np
import pytest
from report_support import Page
from table_support import read_table

import visgraft


def test_an_evaluation_has_bounds_a_report_and_a_row_for_each_image(task, jobs, trained, tmp_path):
    result = trained(task)
    predictor = visgraft.load(result.folder, device="cpu")
    metrics, rows = predictor.evaluate(jobs[task].data, out=tmp_path), read_table(tmp_path / "predictions.csv")
    (low, high), value = metrics["interval"], next(iter(metrics.values()))
    assert metrics["baseline"] < low < value < high and [low, high] == pytest.approx(result.metrics["interval"])
    assert len(rows) == metrics["count"] and "95% interval" in Page(tmp_path / "report.html").text[""]
    if task == "detect":
        boxes = sum(row["boxes"] for row in metrics["per_class"].values())
        assert sum(int(row["found"]) + int(row["missed"]) for row in rows) == boxes
    else:
        shares, pixels = ([float(row[name]) for row in rows] for name in ("pixel_accuracy", "labelled_pixels"))
        assert np.average(shares, weights=pixels) == pytest.approx(metrics["pixel_accuracy"], abs=1e-5)
    with pytest.raises(visgraft.VisgraftError, match=f"review does not apply to this model, whose task is {task}"):
        predictor.predict(rows[0]["path"], review=True)
