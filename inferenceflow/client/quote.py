"""`inferenceflow quote`: prints a file's cost and finish time for each completion window."""

import argparse
import contextlib
import time
from datetime import timedelta
from typing import Any, cast

from billing.money import format_usd
from inferenceflow.client import inputs
from inferenceflow.client.table_file import TableFile
from inferenceflow.output.formats import as_json, table
from inferenceflow.output.terminal import printable
from inferenceflow.stack.options import StackOptions
from scheduling.policy.durations import format_duration

_COLUMNS = ("WINDOW", "LIKELY COST", "WORST COST", "DONE IN", "AT LATEST", "CAN BE PROMISED")
_REJECTED = "Line {line}, and any like it, would be rejected. {message}"


def quote(arguments: argparse.Namespace) -> int:
    with inputs.working_folder() as folder, contextlib.ExitStack() as cleanup:
        given = inputs.read(arguments, TableFile.from_arguments(arguments), folder)
        options = StackOptions.from_arguments(arguments)
        file, client = given.file, cleanup.enter_context(inputs.service(given, options)).client
        upload_id = file.upload(client)
        try:
            body = {"input_file_id": upload_id, "endpoint": file.endpoint(client)}
            reply = cast(dict[str, Any], client.post("/quotes", body=body, cast_to=object))
        finally:
            file.delete_upload(client, upload_id)
        if arguments.json:
            print(as_json(reply["data"]), flush=True)
        else:
            print(table(_COLUMNS, [_row(each) for each in reply["data"]]), flush=True)
            print(_basis(reply["data"][0]["prediction"]), flush=True)
            for rejection in reply["data"][0].get("rejections", []):
                print(printable(_REJECTED.format_map(rejection)), flush=True)
    return 0


def _row(quote: dict[str, Any]) -> tuple[str, ...]:
    prediction = quote["prediction"]
    return (
        quote["completion_window"],
        format_usd(quote["likely_cost_micro_usd"]),
        format_usd(quote["worst_cost_micro_usd"]),
        _from_now(prediction["finish_at"]) if prediction else "unknown",
        _from_now(prediction["finish_by"]) if prediction else "unknown",
        "yes" if quote["strict_available"] else "no",
    )


def _from_now(unix_time: int) -> str:
    return format_duration(timedelta(seconds=max(1, unix_time - time.time())))


def _basis(prediction: dict[str, Any] | None) -> str:
    if prediction is None:
        return (
            "No time can be given: either no worker is ready whose speed has been measured, or the"
            " service has predictions switched off."
        )
    status = "Calibrated" if prediction["calibrated"] else "Not calibrated"
    return f"{status}: {prediction['source']}."
