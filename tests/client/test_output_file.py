import gzip

import pytest

from inferenceflow.client import output_file


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERENCEFLOW_HOME", str(tmp_path / "home"))

    def write(output, content, replace=False):
        with output_file.writing(output, tmp_path, replace=replace) as file:
            file.write(content)

    return write


def test_earlier_results_are_kept_unless_they_are_the_same_or_to_be_replaced(
    write, tmp_path, capsys
):
    for content in (b"first", b"second", b"second", b"third"):
        write(tmp_path / "out.csv", content)
    write(tmp_path / "out.csv", b"fourth", replace=True)

    kept = {path.name: path.read_text() for path in tmp_path.glob("out.*")}
    assert kept == {"out.1.csv": "first", "out.2.csv": "second", "out.csv": "fourth"}
    assert f"is now in {tmp_path}/out.2.csv" in capsys.readouterr().err


def test_a_write_that_fails_leaves_the_output_as_it_was(write, tmp_path):
    write(tmp_path / "out.csv", b"first")

    with pytest.raises(TypeError):
        write(tmp_path / "out.csv", None, replace=True)

    assert (tmp_path / "out.csv").read_text() == "first"


def test_a_sample_takes_the_place_only_of_an_earlier_sample(write, tmp_path):
    output = tmp_path / "out.csv.gz"
    write(output, b"sample")
    output_file.mark_as_sample(output)
    assert output_file.for_sample(output) == output

    write(output, b"whole")

    assert output_file.for_sample(output) == tmp_path / "out.sample.csv.gz"
    assert gzip.decompress(output.read_bytes()) == b"whole"
