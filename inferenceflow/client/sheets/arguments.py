"""Command-line arguments for CSV and text files."""

import argparse

from inferenceflow.stack.options import IntRange


def add_sheet_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a CSV or text file").add_argument
    prompt = "such as 'Classify: {text}', where {text} is a column, or a text file's line"
    add("--prompt", metavar="TEXT", help=prompt)
    add("--system", metavar="TEXT", help="a system prompt for every row")
    max_tokens = "the limit of each answer (default: the model's)"
    add("--max-tokens", type=IntRange(1, 10**7), metavar="N", help=max_tokens)
    add("--temperature", type=_temperature, metavar="T", help="from 0, the least random, to 2")
    add("--encoding", metavar="NAME", help="if the file is not UTF-8, UTF-16 or Windows-1252")


def _temperature(text: str) -> float:
    try:
        if 0 <= float(text) <= 2:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("give a number from 0 to 2")
