"""Images on a whole stack, on the simulated engine."""

import json

import pytest

from experiments.tiny_model import write_tiny_vision_model
from tests.images import image_line, pdf, pdf_part, picture
from tests.stacks import CommandLine
from tests.system.running import Running

pytestmark = pytest.mark.slow

PARTS = [picture("red"), picture("blue"), pdf_part(pdf("red", "blue"))]
LINES = [json.dumps(image_line(f"r{n}", PARTS[n % 3])) + "\n" for n in range(30)]


def answers(running, batch):
    bodies = running.bodies(running.wait(batch).output_file_id)
    return [bodies[f"r{n}"]["choices"][0]["message"]["content"] for n in range(30)]


def test_images_are_promised_and_survive_a_restore_and_reach_a_confined_host(
    start_stack, cli, tmp_path
):
    model = str(write_tiny_vision_model(tmp_path / "seeing"))
    old = Running(start_stack(tmp_path / "old", model=model, simulated_speed=2000))
    old_cli = CommandLine(tmp_path / "old", cwd=tmp_path)
    assert "is calibrated" in old_cli("calibrate", "--seconds", 16).stdout
    assert old.query("SELECT FROM scheduling_job WHERE has_images AND answered_requests > 0")
    expected = answers(old, old.submit(LINES, window="1h", metadata={"admission": "strict"}))
    assert len(set(expected)) == 3

    old.query("UPDATE scheduling_worker SET paused = true RETURNING id")
    batch = old.wait(old.submit(LINES), lambda batch: batch.status == "in_progress")
    old.client.files.delete(batch.input_file_id)
    archive = old_cli("backup", tmp_path).stdout.splitlines()[-1]
    old.stack.crash()

    assert cli("restore", archive).code == 0
    new = Running(start_stack(model=model, workers=0))
    url = cli("add_host", "rented").stdout.split()[0].removeprefix("WORKER_REDIS_URL=")
    flags = ("--name", "rented", "--model", "seeing", "--engine", "simulated")
    cli.start("worker", *flags, WORKER_REDIS_URL=url)
    assert answers(new, batch) == expected
    new.assert_billed_for_its_answers(new.wait(batch))
    new.assert_reconciled()
