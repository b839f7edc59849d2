"""Command-line arguments for tables."""

import argparse
import csv

from inferenceflow.stack.options import IntRange


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "a table (CSV, JSON records, Parquet, Excel or text), or a folder of images and PDFs"
    ).add_argument
    prompt = "such as 'Classify: {text}', where {text} is a column, or a text file's line"
    add("--prompt", metavar="TEXT", help=prompt)
    add("--system", metavar="TEXT", help="a system prompt for every row")
    add("--schema", metavar="FILE", help="a JSON Schema for the answer; each field is a column")
    add("--choices", type=_listed, metavar="A,B,C", help="the answer is one of these")
    add("--embed", metavar="COLUMN", help="give this column's vectors, in place of a prompt")
    images = "columns that name image or PDF files, which are then sent with the prompt"
    add("--images", type=_listed, action="extend", default=[], metavar="COLUMNS", help=images)
    names = "name the new columns: in order, as label,reason,problem, or as answer=label"
    add("--new-columns", type=_names, default=(), metavar="NAMES", help=names)
    max_tokens = "the limit of each answer (default: the model's)"
    add("--max-tokens", type=IntRange(1, 10**7), metavar="N", help=max_tokens)
    add("--temperature", type=_temperature, metavar="T", help="from 0, the least random, to 2")
    add("--sheet", metavar="NAME", help="of a workbook (default: the first with the columns)")
    add("--encoding", metavar="NAME", help="if the file is not UTF-8, UTF-16 or Windows-1252")


def _listed(text: str) -> list[str]:
    """Split at commas. An item in double quotes may hold one."""
    try:
        return [item.strip() for item in next(csv.reader([text], skipinitialspace=True), [])]
    except csv.Error:
        raise argparse.ArgumentTypeError("give them on one line, with commas between") from None


def _names(text: str) -> list[str] | dict[str, str]:
    names = _listed(text)
    pairs = [name.partition("=") for name in names]
    if not any(sign for _, sign, _ in pairs):
        return names
    if not all(sign for _, sign, _ in pairs):
        raise argparse.ArgumentTypeError("give either names in order, or OLD=NEW for each")
    return {old.strip(): new.strip() for old, _, new in pairs}


def _temperature(text: str) -> float:
    try:
        if 0 <= float(text) <= 2:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("give a number from 0 to 2")
