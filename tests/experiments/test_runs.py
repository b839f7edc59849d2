import pytest
from django.core.management import CommandError

from experiments.models import Run
from experiments.runs import plans, runner, sessions
from experiments.runs.audit import audit, caveats
from providers.models import Throughput
from scheduling.fleet.slots import set_slot_policy
from scheduling.models import Job, ServedModel, Worker
from tests.experiments.played import experiment, experiment_json
from tests.factories import make_embedding_model, make_model
from workers.hardware import describe

FOUR_FIXED = ("--policy", "fixed", "--requests", 4)


def settings_of(model):
    fields = ("fixed_slots", "adaptive_slots", "trace_requests")
    return ServedModel.objects.values_list(*fields).get(pk=model.pk)


def test_runs_send_the_same_prompts_under_different_cache_salts(lab, worker):
    def sent(name):
        worker.leases.clear()
        lab.run(name, worker)
        bodies = {bytes(request.body) for lease in worker.leases for request in lease.requests}
        return bodies, {lease.cache_salt for lease in worker.leases}

    (bodies, salts), (later_bodies, later_salts) = sent("a"), sent("b")
    assert len(bodies) == 4
    assert later_bodies == bodies
    assert later_salts.isdisjoint(salts)


def test_an_abandoned_run_is_parked_and_the_settings_return_after_its_last_lease(lab, worker):
    set_slot_policy(lab.model, fixed=2)
    worker.beat()
    run = lab.begin("left", "sequential", requests=20)
    lab.harness.dispatch()

    sessions.clean_up_abandoned_runs()
    assert settings_of(lab.model) == (1, False, True)

    answered = lab.answer(worker)
    sessions.clean_up_abandoned_runs()
    lab.harness.dispatch()
    assert settings_of(lab.model) == (2, None, False)
    assert (run.job.answered_requests, worker.take()) == (answered, [])
    assert experiment_json("list")[0]["state"] == "interrupted"
    assert "not finished" in audit(plans.get_run("left"))[0]

    experiment("cancel", "left")
    assert "is cancelled" in audit(lab.finish(run, worker))[0]


def test_slots_that_an_operator_chose_meanwhile_are_not_undone(lab, worker):
    run = lab.begin("a")
    set_slot_policy(lab.model, fixed=5)
    lab.finish(run, worker)
    assert settings_of(lab.model) == (5, None, False)


def test_an_intent_is_submitted_once(lab, worker):
    run = lab.begin("a")
    assert plans.submit(run) == plans.submit(plans.get_run("a")) == Job.objects.get()


def test_a_finished_run_is_shown_again_and_its_name_fits_no_other(lab, worker):
    lab.run("a", worker)
    assert experiment_json("run", "a", *FOUR_FIXED)["requests"] == 4
    for other in (("--seed", 1), ("--slots", 3), ("--policy", "adaptive"), ("--model", "other")):
        with pytest.raises(CommandError, match="a is taken by a run of tiny, fixed at 8"):
            experiment("run", "a", *FOUR_FIXED, *other)
    assert Job.objects.count() == 1


def test_nothing_is_submitted_to_workers_that_do_not_take_the_policy(lab, worker, monkeypatch):
    monkeypatch.setattr(runner, "POLICY_SECONDS", 0.3)
    monkeypatch.setattr(runner.time, "sleep", lambda _: (worker.beat(), lab.harness.dispatch()))
    with pytest.raises(CommandError, match=r"do not run sequential .*w1 reports 8 slots"):
        experiment("run", "a", "--policy", "sequential", "--requests", 4)
    assert not Job.objects.exists()
    assert settings_of(lab.model) == (None, None, False)


def test_a_change_of_policy_in_mid_run_spoils_it(lab, worker, monkeypatch):
    def meanwhile(_):
        if Job.objects.exists():
            set_slot_policy(lab.model, fixed=3)
        lab.answer(worker)

    monkeypatch.setattr(runner.time, "sleep", meanwhile)
    for _ in range(2):
        with pytest.raises(CommandError, match=r"a is invalid .*slots were changed"):
            experiment("run", "a", *FOUR_FIXED)


def test_other_jobs_refuse_a_start_and_flag_a_run_that_they_join(lab, worker, customer):
    run = lab.begin("joined")
    lab.harness.submit(customer, 3)
    assert caveats(lab.finish(run, worker)) == ["3 request(s) of other jobs shared its workers."]
    assert "joined: 3 request(s) of other jobs" in experiment("compare", "joined")
    assert caveats(lab.run("alone", worker)) == []

    lab.harness.submit(customer, 3)
    with pytest.raises(CommandError, match=r"1 other job.*--allow-traffic"):
        experiment("run", "late", *FOUR_FIXED)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("a b", *FOUR_FIXED), "A run's name"),
        (("a", *FOUR_FIXED, "--input-words", 5000), "maximum context length is 2,048"),
        (("a", *FOUR_FIXED, "--model", "absent"), "not served here"),
        (("a", "--policy", "adaptive", "--requests", 4, "--slots", 2), "fixed alone"),
        (("a", "--policy", "fixed", "--requests", 0), "from 1 to"),
        (("a", "--policy", "fixed", "--requests", 10**8), "1,000,000 requests at most"),
    ],
)
def test_bad_options_change_nothing(lab, worker, arguments, complaint):
    with pytest.raises(CommandError, match=complaint):
        experiment("run", *arguments)
    assert not Run.objects.exists()


def test_a_model_that_cannot_chat_is_refused(lab, tmp_path):
    make_embedding_model(tmp_path / "encoder")
    lab.harness.start_worker(model="encoder")

    with pytest.raises(CommandError, match="needs a chat model"):
        experiment("run", "a", *FOUR_FIXED)


def test_it_needs_ready_workers_of_one_kind_and_one_model(lab):
    def refusal():
        with pytest.raises(CommandError) as caught:
            experiment("run", "a", *FOUR_FIXED)
        return str(caught.value)

    assert "No worker is ready" in refusal()
    lab.harness.start_worker("w1")
    lab.harness.start_worker("w2")
    Worker.objects.filter(name="w2").update(hardware="other")
    assert "workers of one kind" in refusal()
    make_model("second")
    lab.harness.start_worker("w3", "second")
    assert "choose one with --model" in refusal()


def test_only_a_long_batched_run_on_a_gpu_counts_as_measured_throughput(lab):
    worker = lab.harness.start_worker(slots=64)
    on_gpu = {"engine": "vllm", "hardware": describe(["NVIDIA GeForce RTX 4090"], ["0.32.0"])}
    for name, requests, changes in (
        ("simulated", 100, on_gpu | {"engine": "simulated"}),
        ("cpu", 100, on_gpu | {"hardware": "Xeon, 2 cores"}),
        ("short", 10, on_gpu),
        ("good", 100, on_gpu),
    ):
        run = lab.begin(name, requests=requests)
        Run.objects.filter(pk=run.pk).update(**changes)
        lab.finish(run, worker)
    measured = Throughput.objects.get()
    assert (measured.source, measured.output_tokens) == ("good", run.job.output_tokens)
