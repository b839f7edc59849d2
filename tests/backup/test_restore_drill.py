from tests.stacks import CommandLine, chat_line
from tests.system.running import Running

LAST_REQUEST = "SELECT last_value FROM scheduling_request_id_seq"


def test_a_backup_taken_in_mid_batch_finishes_in_an_empty_home(start_stack, cli, tmp_path):
    old = Running(start_stack(tmp_path / "old", simulated_speed=200))
    done = old.wait(old.submit([chat_line("first")]))
    done_bodies = old.bodies(done.output_file_id)
    assert done_bodies.keys() == {"first"}
    lines = [chat_line(f"r{n}", max_tokens=64) for n in range(2000)]
    batch = old.wait(old.submit(lines), lambda batch: batch.request_counts.completed > 0)

    backup = CommandLine(tmp_path / "old", cwd=tmp_path / "old")("backup", tmp_path)
    archive = backup.stdout.splitlines()[-1]
    assert old.client.batches.retrieve(batch.id).status == "in_progress"
    old.wait(old.submit([chat_line("too late")]), lambda batch: batch.status != "validating")
    [(last_id_of_the_lost_time,)] = old.query(LAST_REQUEST)
    old.stack.crash()

    restore = cli("restore", archive)
    assert restore.code == 0, restore.stderr
    new = Running(start_stack())
    assert new.stack.api_key == old.stack.api_key
    assert new.query(LAST_REQUEST)[0][0] > last_id_of_the_lost_time
    assert new.bodies(done.output_file_id) == done_bodies
    batch, undisturbed = new.wait(batch), new.wait(new.submit(lines))

    def answers(batch):
        lines = new.lines(batch.output_file_id)
        return [(line["custom_id"], line["response"]["body"]["choices"]) for line in lines]

    assert (batch.status, batch.request_counts.completed) == ("completed", 2000)
    assert answers(batch) == answers(undisturbed)
    new.assert_billed_for_its_answers(batch)
    new.assert_reconciled()
    again = cli("restore", archive)
    assert (again.code, "database is not empty" in again.stderr) == (1, True)
