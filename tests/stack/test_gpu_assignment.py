"""From `up`'s command line to each worker's model, GPUs and arguments."""

import pytest

from inferenceflow import cli
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpu_assignment import assign_gpus
from inferenceflow.stack.home import Home
from inferenceflow.stack.options import StackOptions
from inferenceflow.stack.services import gpu_worker


@pytest.fixture
def workers_of(monkeypatch, tmp_path):
    """On a machine with four GPUs."""
    asked = []
    monkeypatch.setattr("inferenceflow.stack.gpu_assignment.visible_gpus", lambda: list("0123"))
    monkeypatch.setattr("inferenceflow.cli.up.up", lambda given: asked.append(given) or 0)
    monkeypatch.setattr(cli, "_treat_stop_signals_as_ctrl_c", lambda: None)

    def describe(worker):
        process = gpu_worker(Home(tmp_path), {"REDIS_URL": "redis://"}, worker)
        own, _, for_vllm = " ".join(process.command).partition(" -- ")
        assert f"--model {worker.model.name} --name {worker.name}" in own
        return worker.name, worker.model.name, process.env.get("CUDA_VISIBLE_DEVICES"), for_vllm

    def workers_of(words, *more):
        cli.main(["up", *words.split(), *more])
        assignment = assign_gpus(StackOptions.from_arguments(asked[-1]))
        return [describe(worker) for workers in assignment.values() for worker in workers]

    return workers_of


@pytest.mark.parametrize("words", ["--workers 2 --model a", "--model a --workers 2"])
def test_with_one_model_the_order_of_options_is_free(workers_of, words):
    assert workers_of(f"{words} -- -tp 2") == [
        ("local-1", "a", "0,1", "-tp 2"),
        ("local-2", "a", "2,3", "-tp 2"),
    ]


def test_each_model_has_its_own_gpus_and_arguments_after_those_of_all(workers_of):
    words = "--model a --gpus 1,2 --engine-args --enforce-eager --model b --workers 2 --engine-args"

    assert workers_of(words, "--seed '7'", "--model=c", "--workers=0", "--", "--all") == [
        ("local-1", "a", "1,2", "--all --enforce-eager --tensor-parallel-size=2"),
        ("local-2", "b", "0", "--all --seed 7"),
        ("local-3", "b", "3", "--all --seed 7"),
    ]


def test_engines_on_one_gpu_divide_its_memory_unless_told_how(workers_of):
    own = "--engine-args --gpu-memory-utilization=0.1"

    assert workers_of(f"--gpus 3 --model a --model b {own}") == [
        ("local-1", "a", "3", "--gpu-memory-utilization=0.45"),
        ("local-2", "b", "3", "--gpu-memory-utilization=0.1"),
    ]


def test_the_simulated_engine_gets_no_made_up_arguments(workers_of):
    assert workers_of("--engine simulated --model a --gpus 8,9") == [("local-1", "a", "8,9", "")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [("--model a --model a", "a is given twice"), ("--gpus 4", "no GPU 4: choose from 0, 1, 2, 3")],
)
def test_a_gpu_assignment_that_cannot_work_is_refused(workers_of, words, cause):
    with pytest.raises(StackError, match=cause):
        workers_of(words)


@pytest.mark.parametrize("words", ["--gpus 0,0", "--gpus all", "--engine-args 'a", "--model="])
def test_a_malformed_option_is_named(workers_of, words, capsys):
    with pytest.raises(SystemExit):
        workers_of(words)

    assert f"argument {words.split()[0].rstrip('=')}:" in capsys.readouterr().err
