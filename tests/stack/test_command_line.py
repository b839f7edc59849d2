import environ

from inferenceflow.home import read_env, write_env
from inferenceflow.stack.ports import free_port


def test_help_needs_no_settings(cli):
    overview, one = cli("--help"), cli("create_tenant", "--help")

    assert (overview.code, one.code) == (0, 0)
    listed = {line.split()[0] for line in overview.stdout.splitlines() if line.startswith("  ")}
    assert {"up", "run", "jobs", "cancel", "worker", "create_tenant", "reconcile"} <= listed
    assert "--credit" in one.stdout


def test_commands_with_nothing_to_work_on_say_so_in_one_line(cli):
    down = {
        "SECRET_KEY": "only-for-tests",
        "LOCAL_STACK": "true",
        "DATABASE_URL": f"postgres://127.0.0.1:{free_port()}/none",
        "REDIS_URL": f"redis://127.0.0.1:{free_port()}",
    }
    for command, cause in [
        (cli("reconcile"), "inferenceflow up"),
        (cli("jobs", OPENAI_API_KEY="meant-for-another-service"), "inferenceflow up"),
        (cli("reconcil"), "no command 'reconcil'"),
        (cli("reconcile", **down), "database does not answer"),
    ]:
        [sentence] = command.stderr.splitlines()
        assert command.code == 1
        assert cause in sentence


def test_settings_survive_their_file_whatever_the_home_is_called(tmp_path, monkeypatch):
    values = {"STORAGE_ROOT": '/srv/Zoë\'s "data" #1\\files', "REDIS_URL": "redis://:a@b:1/0?c=d"}
    monkeypatch.setattr(environ.Env, "ENVIRON", {})

    write_env(tmp_path / "stack.env", values)
    environ.Env.read_env(tmp_path / "stack.env")

    assert read_env(tmp_path / "stack.env") == environ.Env.ENVIRON == values
