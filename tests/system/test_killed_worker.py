from tests.stacks import chat_line
from tests.system.running import Running


def test_a_worker_killed_in_mid_batch_loses_nothing_and_doubles_no_charge(start_stack):
    running = Running(start_stack(simulated_speed=1500))
    lines = [chat_line(f"r{n}", max_tokens=40) for n in range(300)]
    undisturbed = running.wait(running.submit(lines))

    batch = running.submit(lines)
    running.wait(batch, lambda batch: batch.request_counts.completed > 0)
    with running.stack.outage("local-1"):
        assert running.query("SELECT count(*) FROM scheduling_lease") != [(0,)]
    batch = running.wait(batch)

    def answers(batch):
        lines = running.lines(batch.output_file_id)
        return [(line["custom_id"], line["response"]["body"]["choices"]) for line in lines]

    assert running.query("SELECT generation FROM scheduling_worker") == [(2,)]
    assert (batch.status, batch.request_counts.completed) == ("completed", 300)
    assert answers(batch) == answers(undisturbed)
    assert batch.inferenceflow["cost_micro_usd"] == undisturbed.inferenceflow["cost_micro_usd"]
    running.assert_billed_for_its_answers(batch)
    running.assert_reconciled()
