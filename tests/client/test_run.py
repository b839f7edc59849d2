import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel, Field

import inferenceflow
from billing.money import format_usd
from experiments.tiny_model import write_tiny_vision_model
from tests.images import pdf, picture
from tests.stacks import SIMULATED, CommandLine, chat_line, client_of, simulated_stack


class Rating(BaseModel):
    stars: int = Field(ge=1, le=5)
    is_fair: bool


def outcomes(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def batch_id(command):
    return re.search(r"batch_[0-9a-f]+", command.stderr)[0]


class TestOnARunningStack:
    @pytest.fixture(scope="class")
    @staticmethod
    def stack(tmp_path_factory):
        with simulated_stack(tmp_path_factory.mktemp("home")) as stack:
            yield stack

    @pytest.fixture
    def cli(self, stack, tmp_path):
        with contextlib.closing(CommandLine(stack.home.path, cwd=tmp_path)) as command_line:
            yield command_line

    def test_outcomes_keep_input_order_and_a_failed_line_fails_the_command(
        self, stack, cli, tmp_path
    ):
        ids = [f"{number * 7 % 300}\u2028" for number in range(300)]
        lines = [chat_line(custom_id) for custom_id in ids]
        lines[5] = chat_line(ids[5], messages=[{"role": "user", "content": "long " * 20_000}])
        (tmp_path / "in.jsonl").write_text("".join(lines))

        run = cli("run", "in.jsonl", "-o", "out.jsonl")

        assert run.code == 1, run.stderr
        written = outcomes(tmp_path / "out.jsonl")
        assert [outcome["custom_id"] for outcome in written] == ids
        assert [n for n, o in enumerate(written) if o["response"]["status_code"] != 200] == [5]
        batch = client_of(stack).batches.retrieve(batch_id(run))
        assert f"Bill: {format_usd(batch.inferenceflow['cost_micro_usd'])} " in run.stdout

    def test_a_sample_of_lines_with_no_model_runs_on_the_one_served(self, cli, tmp_path):
        (tmp_path / "in.jsonl").write_text("\n".join(chat_line(c, model=None) for c in "abcde"))

        run = cli("run", "in.jsonl", "--sample", 2, "--show")

        assert run.code == 0, run.stderr
        written = outcomes(tmp_path / "in.results.sample.jsonl")
        assert [outcome["custom_id"] for outcome in written] == ["a", "b"]
        assert (
            written[1]["response"]["body"]["choices"][0]["message"]["content"].strip() in run.stdout
        )

    def test_invalid_lines_fail_the_batch_or_are_skipped_in_place(self, cli, tmp_path):
        lines = [chat_line("a"), "\n", "{oops\n", chat_line("a"), chat_line("b")]
        (tmp_path / "in.jsonl").write_text("".join(lines))

        refused = cli("run", "in.jsonl")
        skipped = cli("run", "in.jsonl", "--skip-invalid-lines")

        assert (refused.code, skipped.code) == (1, 1)
        assert re.findall(r"^  line (\d+):", refused.stderr, re.MULTILINE) == ["3", "4"]
        written = outcomes(tmp_path / "in.results.jsonl")
        places = [o["error"]["line"] if o["error"] else o["custom_id"] for o in written]
        assert places == ["a", 3, 4, "b"]

    def test_a_csv_comes_back_with_answers_and_errors(self, stack, cli, tmp_path):
        rows = f"id;Avis client\n1;Très bon\n\n2;{'long ' * 20_000}\n3;Nul\n4;Unsampled\n"
        (tmp_path / "in.csv").write_text(rows, encoding="cp1252")
        options = ("--system", "Be brief.", "--max-tokens", 3, "--temperature", 0, "--sample", 3)

        run = cli("run", "in.csv", "--prompt", "Classify: {Avis client}", *options)

        assert run.code == 1, run.stderr
        with (tmp_path / "in.results.sample.csv").open(encoding="utf-8-sig", newline="") as file:
            written = list(csv.DictReader(file, delimiter=";"))
        assert [(row["id"], bool(row["answer"])) for row in written] == [
            ("1", True),
            ("2", False),
            ("3", True),
        ]
        assert "context" in written[1]["error"]
        client = client_of(stack)
        sent = client.files.content(client.batches.retrieve(batch_id(run)).input_file_id)
        body = json.loads(sent.text.strip().splitlines()[0])["body"]
        assert [m["content"] for m in body["messages"]] == ["Be brief.", "Classify: Très bon"]
        assert (body["max_tokens"], body["temperature"]) == (3, 0)

    def test_a_csv_with_jsonl_output_keeps_the_apis_fields(self, cli, tmp_path):
        (tmp_path / "in.csv").write_text("id,text\n7,Good\n")

        cli("run", "in.csv", "--prompt", "{text}", "--max-tokens", 3, "-o", "out.jsonl")

        (line,) = outcomes(tmp_path / "out.jsonl")
        assert (line["custom_id"], line["error"], line["id_2"]) == ("row-2", None, "7")
        assert (
            line["response"]["body"]["choices"][0]["message"]["content"].strip() == line["answer"]
        )

    def test_paid_results_survive_a_sample_and_can_be_fetched_again(self, stack, cli, tmp_path):
        source, out = tmp_path / "in.parquet", tmp_path / "out.parquet"
        pq.write_table(pa.table({"text": list("abc"), "gold": [1, 2, 3]}), source)
        (tmp_path / "schema.json").write_text(json.dumps(Rating.model_json_schema()))
        command = ("run", source, "--prompt", "Rate {text}", "--schema", "schema.json", "-o", out)
        run = cli(*command)
        assert run.code == 0, run.stderr
        assert f"{stack.base_url.removesuffix('/v1')}/batches/{batch_id(run)}\n" in run.stderr
        whole = pq.read_table(out)
        assert whole.schema.types[1:4] == [pa.int64(), pa.int64(), pa.bool_()]

        cli(*command, "--sample", 1)
        batches = len(list(client_of(stack).batches.list()))
        cli("results", batch_id(run))
        pq.write_table(pa.table({"text": list("cba")}), source)
        changed = cli("results", batch_id(run), "-o", "changed.parquet")

        assert pq.read_table(out) == whole
        assert len(pq.read_table(tmp_path / "out.sample.parquet")) == 1
        assert pq.read_table(tmp_path / f"{batch_id(run)}.results.parquet") == whole
        assert "has changed" in changed.stderr
        bare = pq.read_table(tmp_path / "changed.parquet")
        assert (bare["prompt"][2].as_py(), bare["stars"]) == ("Rate c", whole["stars"])
        assert len(list(client_of(stack).batches.list())) == batches

    def test_map_reattaches_after_an_interruption(self, stack, monkeypatch, capsys):
        monkeypatch.setenv("INFERENCEFLOW_HOME", str(stack.home.path))
        rows = [{"text": "Good"}, {"text": "long " * 20_000}]
        interrupted = mock.patch(
            "inferenceflow.client.execution.follow", side_effect=KeyboardInterrupt
        )
        with interrupted, pytest.raises(KeyboardInterrupt):
            inferenceflow.map(rows, "Rate {text}", schema=Rating)
        first = re.search(r"batch_[0-9a-f]+", capsys.readouterr().err)[0]

        good, long = inferenceflow.map(rows, "Rate {text}", schema=Rating, client=client_of(stack))

        assert f"Reattached to {first}" in capsys.readouterr().err
        assert Rating.model_validate(good, strict=True)
        assert (long["stars"], "context" in long["error"]) == (None, True)
        with pytest.raises(inferenceflow.ClientError, match="No model here gives embeddings"):
            inferenceflow.map(rows, embed="text")
        with pytest.raises(inferenceflow.ClientError, match="No model here can see images"):
            inferenceflow.map([{"scan": picture()}], "Total?", images="scan")

    def test_a_job_that_finished_unwatched_is_not_paid_for_twice(self, stack, cli, tmp_path):
        (tmp_path / "in.jsonl").write_text(chat_line("unwatched"))
        with stack.outage("dispatcher"):
            first = cli.start("run", "in.jsonl")
            first.wait_for("Submitted")
            first.process.send_signal(signal.SIGINT)
            assert first.wait() == 130
            # From another machine, the digest in its metadata finds the job.
            afar = cli.start("run", "in.jsonl", INFERENCEFLOW_HOME=os.devnull, **stack.client_env)
            afar.wait_for(f"Reattached to {batch_id(first)}")
        assert afar.wait() == 0
        assert "goes on" in first.stderr

        second = cli("run", "in.jsonl")

        assert (second.code, batch_id(second)) == (0, batch_id(first))


@pytest.mark.slow
def test_a_folder_gives_a_row_for_each_file_from_run_results_and_map(tmp_path, monkeypatch):
    (folder := tmp_path / "scans.2026").mkdir()
    files = {"a.png": picture("red"), "b.pdf": pdf("blue"), "c.jpg": b"no", "d.png": picture("red")}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    model = str(write_tiny_vision_model(tmp_path / "seeing"))
    asked = (folder, "--prompt", "What?", "--max-tokens", 9)

    with simulated_stack(tmp_path / "home", model=model) as stack:
        cli = CommandLine(stack.home.path, cwd=tmp_path)
        assert cli("quote", *asked).code == 0
        assert client_of(stack).files.list().data == []
        run = cli("run", *asked)
        assert cli("results", batch_id(run), "-o", "again.csv").code == 0
        monkeypatch.setenv("INFERENCEFLOW_HOME", str(stack.home.path))
        mapped = inferenceflow.map(folder, "What?", max_tokens=9)

    written = (tmp_path / "scans.2026.results.csv").read_text("utf-8-sig")
    a, b, c, d = rows = list(csv.DictReader(written.splitlines()))
    assert ([row["file"] for row in rows], run.code) == (list(files), 1)
    assert a["answer"] == d["answer"] != b["answer"] != ""
    assert "neither an image nor a PDF" in c["error"]
    assert (tmp_path / "again.csv").read_text("utf-8-sig") == written
    assert [{name: cell or "" for name, cell in row.items()} for row in mapped] == rows


def test_the_package_is_cheap_to_import_and_map_needs_no_django():
    program = (
        "import sys, inferenceflow; assert not {'openai', 'pyarrow'} & set(sys.modules);"
        " assert inferenceflow.map([], 'Rate {text}') == []; assert 'django' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", program], check=True)


def test_run_starts_a_stack_and_resumes_its_job_after_ctrl_c(cli, tmp_path):
    ids = [str(number) for number in range(50)]
    (tmp_path / "in.jsonl").write_text("".join(map(chat_line, ids)))
    first = cli.start("run", "in.jsonl", *SIMULATED, "--simulated-speed", 100, "--slots", 1)
    first.wait_for("Submitted")

    first.process.send_signal(signal.SIGINT)

    assert first.wait() == 130
    assert f"inferenceflow cancel {batch_id(first)}" in first.stderr
    first.assert_its_servers_ended()

    second = cli("run", "in.jsonl", *SIMULATED)

    assert (second.code, batch_id(second)) == (0, batch_id(first)), second.stderr
    assert [outcome["custom_id"] for outcome in outcomes(tmp_path / "in.results.jsonl")] == ids
    second.assert_its_servers_ended()


def test_jobs_and_cancel_work_with_the_stack_stopped(start_stack, cli):
    stack = start_stack(workers=0)
    client = client_of(stack)
    file = client.files.create(file=chat_line("a").encode(), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    assert batch.id in cli("jobs").stdout
    stack.stop()

    cancel = cli("cancel", batch.id)

    assert cancel.code == 0, cancel.stderr
    assert f"{batch.id} cancelled" in cancel.stdout
    cancel.assert_its_servers_ended()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.jsonl"], "absent.jsonl cannot be read"),
        (["in.jsonl", "-o", "in.jsonl"], "would overwrite"),
        (["in.jsonl", "-o", "absent/out.jsonl"], "cannot be written"),
        (["in.jsonl", "--model", "another"], "--model gives another"),
        (["in.jsonl", "--max-tokens", "5"], "for a CSV or text file"),
        (["in.csv", "--prompt", "{text}"], "no column 'text'"),
        (["in.csv", "--prompt", "{id}", "-o", "out.xls"], "No .xls file can be written"),
    ],
)
def test_a_mistake_is_told_before_anything_starts(cli, tmp_path, arguments, cause):
    (tmp_path / "in.jsonl").write_text(chat_line("a"))
    (tmp_path / "in.csv").write_text("id,review\n1,Good\n")

    run = cli("run", *arguments, "--engine", "simulated")

    assert (run.code, cause in run.stderr) == (1, True)
    assert not cli.home.exists()
