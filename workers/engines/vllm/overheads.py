"""Removes per-request work in vLLM's front end that a worker does not need."""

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
    """Removes vLLM's Prometheus logger. A worker's metrics go out in its heartbeats."""
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    loggers = engine.logger_manager.stat_loggers
    loggers[:] = [each for each in loggers if not isinstance(each, PrometheusStatLogger)]


def _check_each_schema_once() -> None:
    """Caches vLLM's check of a JSON schema, which spends milliseconds on building a grammar."""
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
