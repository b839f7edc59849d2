"""The examples in the README and the docs. docs/contributing.md tells how to mark them."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.manual.pages import PAGES, ROOT, blocks, page_name
from tests.stacks import simulated_stack


def program_of(page):
    """A page's examples as one Python program, in which a shell block is a call."""
    steps = []
    for mark, language, code in blocks(page):
        if language == "python" and not mark.startswith("not run: "):
            steps.append(code)
        elif mark == "run":
            command = ["bash", "-euo", "pipefail", "-c", code]
            steps.append(f"__import__('subprocess').run({command!r}, check=True)")
    return "\n".join(steps)


@pytest.fixture(scope="module")
def terminal(tmp_path_factory):
    """The environment of someone who has run `up` and loaded client.env."""
    home = tmp_path_factory.mktemp("stack") / "home"
    with simulated_stack(home, env={"WEBHOOK_ALLOWED_NETWORKS": "127.0.0.1"}) as stack:
        stack.wait_for_all_workers()
        env = {name: value for name, value in os.environ.items() if "DJANGO" not in name}
        yield env | {
            "PATH": f"{sysconfig.get_path('scripts')}:{env['PATH']}",
            "INFERENCEFLOW_HOME": str(home),
            "OPENAI_BASE_URL": stack.base_url,
            "OPENAI_API_KEY": stack.api_key,
        }


@pytest.mark.parametrize("page", list(filter(program_of, PAGES)), ids=page_name)
def test_the_examples_run(page, terminal, tmp_path):
    shutil.copy(ROOT / "docs/examples/questions.jsonl", tmp_path / "requests.jsonl")
    (tmp_path / "examples.py").write_text(program_of(page))
    command = [sys.executable, "examples.py"]

    done = subprocess.run(command, cwd=tmp_path, env=terminal, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "BatchError" not in done.stdout  # An example that prints a batch's errors has none.


@pytest.mark.parametrize("name", ["README.md", "docs/quick-start.md"])
def test_a_newcomer_can_paste_each_python_block_by_itself(name):
    undefined_names = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"]
    for _, language, code in blocks(ROOT / name):
        if language == "python":
            done = subprocess.run(undefined_names, input=code, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
