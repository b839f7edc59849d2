"""Shell examples that need a GPU, money or another machine still name real commands and options."""

import argparse
import functools
import re
import subprocess
import sys

import pytest
from django.core import management

from inferenceflow.cli import COMMANDS
from tests.manual.pages import PAGES, blocks, page_name

CALL = re.compile(r"(?:^|\s)inferenceflow ([a-z_]+)\b(.*?)(?= -- | #|&&|\||$)", re.M)
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def calls(page):
    for _, language, code in blocks(page):
        if language == "sh":
            unquoted = re.sub(r"'[^'\n]*'", "", code.replace("\\\n", " "))
            yield from CALL.findall(unquoted)


@functools.cache
def options_of(name, *words):
    if name in COMMANDS:
        command = [sys.executable, "-m", "inferenceflow", name, *words, "--help"]
        return set(OPTION.findall(subprocess.check_output(command, text=True)))
    command = management.load_command_class(management.get_commands()[name], name)
    return _options(command.create_parser("inferenceflow", name))


def _options(parser):
    found = set(parser._option_string_actions)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found = found.union(*map(_options, action.choices.values()))
    return found


@pytest.mark.parametrize("page", [page for page in PAGES if any(calls(page))], ids=page_name)
def test_each_command_and_option_exists(page):
    for name, rest in calls(page):
        known = options_of(name, *rest.split()[:1]) if name == "serve" else options_of(name)
        assert set(OPTION.findall(rest)) - known == set(), f"inferenceflow {name}{rest}"
