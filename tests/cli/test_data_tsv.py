import subprocess
import sys

from tsv_samples import image_bytes, usual_rows


def test_pack_concat_index_and_remove(tmp_path):
    def visgraft(*words):
        command = [sys.executable, "-m", "visgraft", "data", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.returncode, (done.stdout or done.stderr).strip()

    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        (tmp_path / "pets" / name / "1.png").write_bytes(image_bytes(0))
    assert visgraft("pack", "pets", "--out", "p", "--shards", "2") == (0, "p/data.yaml: 2 samples")
    assert visgraft("concat", "p/data.00001.tsv", "p/data.00000.tsv", "--out", "all.tsv") == (0, "all.tsv: 2 rows")
    (tmp_path / "all.lineidx").unlink()
    assert visgraft("index", "all.tsv") == (0, "all.tsv: 2 rows")
    assert [key for key, _ in usual_rows(tmp_path / "all.tsv")] == ["dog/1.png", "cat/1.png"]
    assert visgraft("remove", "all.tsv") == (0, "removed all.tsv")
    assert not list(tmp_path.glob("all*"))
    status, message = visgraft("index", "all.tsv")
    assert status == 2 and message.startswith("error: cannot read all.tsv")
