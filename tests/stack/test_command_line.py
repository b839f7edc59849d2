import environ

from inferenceflow.stack.home import Home, read_env, write_env
from inferenceflow.stack.ports import free_port
from inferenceflow.stack.servers import Servers


def test_help_needs_no_settings(cli):
    overview, one = cli("--help"), cli("create_tenant", "--help")

    assert (overview.code, one.code) == (0, 0)
    listed = {line.split()[0] for line in overview.stdout.splitlines() if line.startswith("  ")}
    assert {"up", "run", "jobs", "cancel", "worker", "create_tenant", "reconcile"} <= listed
    assert "install_cpu_engine" in listed  # The longest name, apart from its summary.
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
        (cli("serve", "web"), "DATABASE_URL"),
        (cli("serve", "flower", FLOWER_PASSWORD="short"), "FLOWER_PASSWORD"),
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


def test_the_local_switches_are_on_unless_the_environment_says_otherwise(cli):
    home = Home(cli.home)
    urls = {"DATABASE_URL": "postgres:////nonexistent/none", "REDIS_URL": "redis://127.0.0.1:0"}

    def switches_on(**env):
        settings = cli("diffsettings", **urls | env).stdout
        names = ("SCHEDULER_V2_ENABLED", "ADAPTIVE_DISPATCH_ENABLED", "ESTIMATOR_CALIBRATED")
        return [f"{name} = True" in settings for name in names if name in settings]

    Servers(home, urls).start()
    assert switches_on(ESTIMATOR_CALIBRATED="false") == [True, True, False]
    Servers(home, urls | {"SCHEDULER_V2_ENABLED": "false"}).start()
    assert switches_on() == [False, True, True]
    another_service = {
        "DATABASE_URL": "postgres:////nonexistent/other",
        "SECRET_KEY": home.secret("x"),
    }
    assert switches_on(**another_service) == [False, False, False]
