import time
from unittest import mock

from openai.types import Batch

from inferenceflow.client.batch_file import BatchFile
from inferenceflow.client.submission import Submission
from tests.stacks import chat_line


def test_a_run_reattaches_to_its_batch_but_not_to_a_retry_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERENCEFLOW_HOME", str(tmp_path / "home"))
    (tmp_path / "saved").write_text(chat_line("a"))
    client, file = mock.Mock(), BatchFile(tmp_path / "saved", tmp_path)
    client.batches.create.return_value.id = "batch_first"
    submission = Submission(client, file, window="1h", options={})
    submission.create()
    submission.mark_collected()

    def find(retry_of):
        batch = Batch.construct(
            status="in_progress",
            created_at=int(time.time()),
            metadata=client.batches.create.call_args.kwargs["metadata"],
            inferenceflow={"retry_of": retry_of},
        )
        client.batches.list.return_value = [batch]
        return submission.find()

    assert find(retry_of=None) is not None
    assert find(retry_of="batch_first") is None
