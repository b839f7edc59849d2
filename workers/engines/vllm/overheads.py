"""Work that vLLM's front end repeats for each request, and that a worker can do without."""

import gc
import hashlib
import json
from typing import Any

_MAX_CACHED_SCHEMAS = 1024


def trim(engine: Any) -> None:
    _drop_prometheus_logger(engine)
    _check_each_schema_once()
    gc.freeze()  # Or each full collection would walk all of torch and vLLM.


def _drop_prometheus_logger(engine: Any) -> None:
    """A worker serves no metrics of vLLM's: its heartbeats carry them."""
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    loggers = engine.logger_manager.stat_loggers
    loggers[:] = [each for each in loggers if not isinstance(each, PrometheusStatLogger)]


def _check_each_schema_once() -> None:
    """vLLM parses a JSON schema into a grammar only to check it, which takes milliseconds."""
    from vllm.v1.structured_output import backend_xgrammar

    validate, valid = backend_xgrammar.validate_xgrammar_grammar, set[bytes]()

    def validate_once(params: Any) -> None:
        if not (schema := params.structured_outputs and params.structured_outputs.json):
            validate(params)
        elif (digest := hashlib.blake2b(json.dumps(schema).encode()).digest()) not in valid:
            validate(params)
            if len(valid) == _MAX_CACHED_SCHEMAS:
                valid.clear()
            valid.add(digest)

    backend_xgrammar.validate_xgrammar_grammar = validate_once
