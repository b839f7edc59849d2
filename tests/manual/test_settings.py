"""docs/settings.md against the code that reads the environment."""

import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAME = re.compile(r"[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|TMPDIR")
NOT_FOR_OPERATORS = {"DJANGO_SETTINGS_MODULE", "INFERENCEFLOW_DRILL", "LD_LIBRARY_PATH"}
READ_BY_LIBRARIES = re.compile(r"AWS_\w+|FORWARDED_ALLOW_IPS|TMPDIR|WEB_CONCURRENCY")
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, None: 1}


def documented_defaults():
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", (ROOT / "docs/settings.md").read_text(), re.M)
    return {name: default for names, default in rows for name in NAME.findall(names)}


def sources():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    return [path for name in packages["root_packages"] for path in (ROOT / name).rglob("*.py")]


def reads():
    """Each call that takes a variable's name: any in the settings, elsewhere those of `environ`."""
    for path in sources():
        for call in ast.walk(ast.parse(path.read_text())):
            match call:
                case ast.Call(args=[ast.Constant(str(name)), *_]) if NAME.fullmatch(name):
                    reader = ast.unparse(call.func)
                    if path.parent.name == "settings" or reader in ("os.environ.get", "os.getenv"):
                        yield name, call


def test_every_setting_is_documented():
    read = {name for name, _ in reads()}

    assert {"SECRET_KEY", "MAX_FILE_BYTES", "WEBHOOK_ALLOWED_NETWORKS", "HF_TOKEN"} <= read
    assert read - NOT_FOR_OPERATORS - set(documented_defaults()) == set()


def test_every_documented_setting_exists():
    in_the_code = {name for path in sources() for name in NAME.findall(path.read_text())}
    ours = {name for name in documented_defaults() if not READ_BY_LIBRARIES.fullmatch(name)}

    assert ours - in_the_code == set()


def test_documented_numbers_and_switches_are_the_real_defaults():
    documented, real, told = documented_defaults(), {}, {}
    for name, call in reads():
        default = next((word.value for word in call.keywords if word.arg == "default"), None)
        code = ast.unparse(default) if default else ""
        if re.fullmatch(r"True|False|[\d.* ]+", code) and name in documented:
            real[name], told[name] = eval(code), _value(documented[name])

    assert len(real) > 30
    assert told == real


def _value(text):
    if number := re.match(r"([\d,]+(?:\.\d+)?)(?: ([KMG]iB))?", text):
        return float(number[1].replace(",", "")) * UNITS[number[2]]
    return {"true": True, "false": False}.get(re.split(r"\W", text)[0], text)
