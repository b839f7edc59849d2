import argparse

from inferenceflow.stack.options import IntRange


def add_sheet_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a CSV or text file")
    group.add_argument(
        "--prompt",
        metavar="TEXT",
        help="such as 'Classify: {text}', where {text} is a column, or a text file's line",
    )
    group.add_argument("--system", metavar="TEXT", help="a system prompt for every row")
    group.add_argument(
        "--max-tokens",
        type=IntRange(1, 10**7),
        metavar="N",
        help="the limit of each answer (default: the model's)",
    )
    group.add_argument(
        "--temperature", type=_temperature, metavar="T", help="from 0, the steadiest, to 2"
    )
    group.add_argument(
        "--encoding", metavar="NAME", help="if the file is not UTF-8, UTF-16 or Windows-1252"
    )


def _temperature(text: str) -> float:
    try:
        if 0 <= float(text) <= 2:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("give a number from 0 to 2")
