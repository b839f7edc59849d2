"""`up` and `doctor` on stand-ins for GPU machines. Nothing here has run on a GPU."""

import re
from types import SimpleNamespace

import pynvml
import pytest
from django.db import connection

from inferenceflow import cli as command_line
from inferenceflow.management.commands import prepare_stack
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.fitting import Registration, connect, fit_to_gpus, registrations
from inferenceflow.stack.options import Model, StackOptions
from scheduling.models import ServedModel
from tests.gpu_machine import (
    GEMMA3_4B,
    LLAMA_70B,
    QWEN3_4B,
    install_nvml,
    pretend_gpus,
    write_model,
)

AWQ_70B = LLAMA_70B | {"quantization_config": {"quant_method": "awq", "bits": 4}}
CONFIGS = {"4b": QWEN3_4B, "70b": LLAMA_70B, "70b-awq": AWQ_70B, "gemma": GEMMA3_4B}


@pytest.fixture
def machine(monkeypatch, tmp_path, database_url, capsys):
    """Gives `up`'s plan and `doctor`'s report for a command line."""
    for name, config in CONFIGS.items():
        write_model(tmp_path / name, config)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", database_url)
    monkeypatch.setattr(command_line, "_treat_stop_signals_as_ctrl_c", lambda: None)
    said = []

    def up(words):
        asked = []
        monkeypatch.setattr("inferenceflow.cli.up.up", lambda given: asked.append(given) or 0)
        command_line.main(["up", *words.split()])
        assignment = fit_to_gpus(StackOptions.from_arguments(asked[0]), database_url, said.append)
        return [
            (
                " ".join("+".join(each.options.gpus) for each in workers),
                " ".join(workers[0].options.engine_args),
                model.context_length,
            )
            for model, workers in assignment.items()
        ]

    def doctor(words):
        return command_line.main(["doctor", *words.split()]), capsys.readouterr().out

    def install(*sizes_gb, **options):
        pretend_gpus(monkeypatch, tmp_path, sizes_gb, **options)

    return SimpleNamespace(install=install, up=up, doctor=doctor, said=said)


@pytest.mark.parametrize(
    ("model", "count", "gb", "workers", "context"),
    [
        ("4b", 1, 12, "0", 8192),
        ("4b", 2, 12, "0 1", 8192),
        ("4b", 4, 12, "0 1 2 3", 8192),
        ("4b", 1, 24, "0", 32_768),
        ("4b", 2, 24, "0 1", 32_768),
        ("4b", 4, 24, "0 1 2 3", 32_768),
        ("4b", 1, 80, "0", 32_768),
        ("4b", 2, 80, "0 1", 32_768),
        ("4b", 4, 80, "0 1 2 3", 32_768),
        ("70b", 2, 80, "0+1", 16_384),
        ("70b", 3, 80, "0+1", 16_384),
        ("70b", 4, 80, "0+1 2+3", 16_384),
        ("70b", 8, 24, "0+1+2+3+4+5+6+7", 32_768),
        ("70b-awq", 1, 80, "0", 32_768),
        ("70b-awq", 4, 24, "0+1 2+3", 8192),
        ("gemma", 1, 12, "0", 32_768),
    ],
)
def test_up_and_doctor_choose_a_placement_that_fits(machine, model, count, gb, workers, context):
    machine.install(*[gb] * count)
    width = workers.split()[0].count("+") + 1
    arguments = f"--tensor-parallel-size={width}" if width > 1 else ""

    assert machine.up(f"--model {model}") == [(workers, arguments, context)]
    code, report = machine.doctor(f"--model {model}")
    assert code == 0
    assert re.findall(r"GPU ([\d+]+)", re.search(r"ok +Fit .*", report)[0]) == workers.split()
    assert re.search(rf"ok +Context +{context:,} tokens", report)


@pytest.mark.parametrize(
    ("count", "gb"), [(1, 12), (2, 12), (4, 12), (1, 24), (2, 24), (4, 24), (1, 80)]
)
def test_up_and_doctor_say_why_a_70b_model_does_not_fit(machine, count, gb):
    machine.install(*[gb] * count)
    why = rf"does not fit: .* about 1[45]\d\.\d GB .* has {count} x {min(gb, 79.6)} GB; choose a sm"

    with pytest.raises(StackError, match=why):
        machine.up("--model 70b")
    code, report = machine.doctor("--model 70b")
    assert code == 1
    assert re.search(why, report)


@pytest.mark.parametrize(
    ("sizes", "words", "expected"),
    [
        ([12, 12], "4b --context-length 32768", ("0+1", "--tensor-parallel-size=2", 32_768)),
        ([24], "4b --context-length 4000", ("0", "", 4000)),
        ([24] * 4, "4b --workers 2", ("0 1", "", 32_768)),
        ([80] * 4, "70b --workers 1", ("0+1", "--tensor-parallel-size=2", 16_384)),
        (
            [24] * 4,
            "4b -- --tensor_parallel_size 2",
            ("0+1 2+3", "--tensor_parallel_size 2", 32_768),
        ),
        ([24] * 4, "4b --gpus 1,2", ("1+2", "--tensor-parallel-size=2", 32_768)),
        ([24], "4b --workers 2", ("0 0", "--gpu-memory-utilization=0.45", 8192)),
        ([4, 24], "4b", ("1", "", 32_768)),
        ([12, 12], "4b -- -dp 2", ("0+1", "-dp 2", 8192)),
        ([80], "70b -- -q fp8", ("0", "-q fp8", 8192)),
    ],
)
def test_the_operators_choices_and_uneven_machines(machine, sizes, words, expected):
    machine.install(*sizes)

    assert machine.up(f"--model {words}") == [expected]


def test_parallelism_in_a_config_file_is_respected(machine, tmp_path):
    machine.install(24, 24, 24, 24)
    (tmp_path / "vllm.yaml").write_text("tensor-parallel-size: 4\nseed: 1\n")

    assert machine.up("--model 4b -- --config vllm.yaml") == [
        ("0+1+2+3", "--config vllm.yaml", 32_768)
    ]


def test_models_divide_the_gpus_by_their_needs(machine):
    machine.install(80, 80, 80, 80)

    assert [each[0] for each in machine.up("--model 70b --model 4b")] == ["0+1", "2 3"]
    machine.install(12, 12)
    with pytest.raises(StackError, match=r"^70b does not fit"):
        machine.up("--model 4b --model 70b")


def test_a_display_keeps_its_memory_and_a_busy_gpu_is_left_alone(machine):
    machine.install(24, 24, used_gb=[2, 20])

    assert machine.up("--model 4b") == [("0", "--gpu-memory-utilization=0.89", 32_768)]


@pytest.mark.parametrize(
    ("sizes", "words", "cause"),
    [
        ([12], "4b --context-length 32768", "about 15.0 GB .* give --context-length 8192"),
        ([24] * 3, "4b --gpus 0,1,2", "cannot be divided among 3 GPUs; give each worker 2"),
        ([12], "4b --workers 2", "45% of 1 x 12 GB; run fewer workers"),
        ([80, 80], "70b --workers 2", "give each worker more GPUs"),
        ([24], "./absent", "cannot be read"),
    ],
)
def test_a_choice_that_cannot_work_is_refused_with_its_fix(machine, sizes, words, cause):
    machine.install(*sizes)

    with pytest.raises(StackError, match=cause):
        machine.up(f"--model {words}")
    code, report = machine.doctor(f"--model {words}")
    assert code == 1
    assert re.search(f"FAIL .*{cause}", report)


def test_a_registered_model_keeps_its_context_and_is_tried_anyway(machine, monkeypatch, tmp_path):
    registered = {"served": Registration(str(tmp_path / "4b"), "local-0", 32_768)}
    monkeypatch.setattr("inferenceflow.stack.fitting.registrations", lambda _: registered)

    machine.install(12, 12)
    assert machine.up("--model served") == [("0+1", "--tensor-parallel-size=2", 32_768)]
    machine.install(12)
    assert machine.up("--model served") == [("0", "", 32_768)]
    assert re.search("may not fit: .* give --context-length 8192", machine.said[-2])


def test_an_old_driver_is_refused_unless_it_has_the_compatibility_libraries(machine, monkeypatch):
    machine.install(24, driver="570.133.20")

    with pytest.raises(StackError, match=r"570\.133\.20, .* needs driver 580"):
        machine.up("--model 4b")
    assert machine.doctor("--model 4b")[0] == 1
    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "1")
    assert machine.doctor("--model 4b")[0] == 0


def test_doctor_fails_a_gpu_that_vllm_does_not_support(machine):
    machine.install(24, capability="7.0")

    assert re.search("FAIL +GPU 0 .* compute capability is 7.0", machine.doctor("--model 4b")[1])


@pytest.mark.parametrize(
    ("gpus", "driver", "expected"),
    [
        ([], pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "no NVIDIA driver is installed"),
        ([{}], pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "version mismatch.*reboot"),
        ([{"memory": None}], "580.95.05", "GPU 0 .* does not report its memory"),
    ],
)
def test_doctor_says_what_nvml_cannot_read(machine, monkeypatch, tmp_path, gpus, driver, expected):
    install_nvml(monkeypatch, tmp_path, gpus, driver=driver)

    assert re.search(f"warn .*{expected}", machine.doctor("--model 4b")[1])


def test_an_old_gpu_beside_newer_ones_gets_no_worker(machine):
    machine.install(24, 24, 24, capability=["8.9", "6.1", "8.9"])

    assert machine.up("--model 4b") == [("0 2", "", 32_768)]
    code, report = machine.doctor("--model 4b")
    assert code == 0
    assert re.search("warn +GPU 1 .* leaves it out", report)


def test_a_worker_gets_the_gpus_that_its_arguments_ask_for(machine):
    machine.install(24, 24, used_gb=[20])

    assert machine.up("--model 4b -- -tp 2") == [("0+1", "-tp 2", 32_768)]
    report = machine.doctor("--model 4b -- -tp 4")[1]
    assert re.search("warn +Fit .* ask for 4 GPUs, and a worker has 2", report)


def test_the_database_url_is_read_as_django_reads_it(database_url):
    connect(f"{database_url}?server_side_binding=1").close()
    with pytest.raises(StackError, match="DATABASE_URL is not valid"):
        connect(database_url.partition("://")[2])


def test_doctor_tries_the_urls_and_shows_no_password(machine, monkeypatch, redis_url, database_url):
    machine.install(24)
    monkeypatch.setenv("REDIS_URL", redis_url)
    code, report = machine.doctor("--model 4b")
    assert code == 0
    assert re.search(r"PostgreSQL \d+, in DATABASE_URL\n.*Redis [\d.]+, in REDIS_URL", report)

    monkeypatch.setenv("DATABASE_URL", re.sub(r":\w+@", ":SECRET@", database_url))
    monkeypatch.setenv("REDIS_URL", re.sub(r":\w+@", ":SECRET@", redis_url))
    monkeypatch.setenv("WORKER_REDIS_URL", "redis://:SECRET/1@127.0.0.1")
    code, report = machine.doctor("--model 4b")

    assert code == 1
    assert re.findall(r"FAIL .*?(\w+_URL)", report) == [
        "DATABASE_URL",
        "REDIS_URL",
        "WORKER_REDIS_URL",
    ]
    assert "SECRET" not in report


def test_up_registers_the_context_and_changes_it_only_if_asked(transactional_db, tmp_path):
    folder = str(write_model(tmp_path / "4b", QWEN3_4B))

    def served_after(context_length):
        prepare_stack._register(Model("4b", folder, context_length))
        with connect(database_of_tests) as database:
            context = registrations(database)["4b"].context_length
        return context, ServedModel.objects.get().default_output_limit

    database_of_tests = "postgres://{USER}:{PASSWORD}@{HOST}:{PORT}/{NAME}".format(
        **connection.settings_dict
    )
    assert served_after(8192) == served_after(None) == (8192, 2048)
    assert served_after(2048) == (2048, 512)


def test_a_pools_workers_get_the_gpus_that_its_largest_model_needs(machine):
    machine.install(80, 80, 80, 80)

    small, large = machine.up("--pool 2 --model 4b --model 70b")

    assert small[:2] == ("0+1 2+3", "")
    assert large[:2] == ("0+1 2+3", "--tensor-parallel-size=2")
    assert machine.doctor("--pool 2 --model 4b --model 70b")[0] == 0
