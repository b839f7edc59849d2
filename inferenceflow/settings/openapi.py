"""The API's OpenAPI document."""

_DESCRIPTION = """\
OpenAI's Files and Batches API, with deadlines and a prepaid wallet. Times are Unix seconds, and
amounts are integers of micro-USD (1,000,000 is one dollar). What InferenceFlow adds to one of
OpenAI's objects is under its key `inferenceflow`.

To try it, press **Authorize** and give your API key. Upload a file, ask for a quote, create a batch
with the file's id, and list its results. The calls are real, and are billed.

- **Deadlines.** A batch's `completion_window` is any time from `10s` to `7d`, and a longer one
  usually costs less. Its `prediction` says when it should finish. A late batch goes on, and is
  repriced at the cheapest tier.
- **Promises.** With `admission` set to `strict`, a batch runs only if the service can promise its
  deadline, beside the promises that it has already made. Otherwise it fails at no cost, and its
  `counter_offer` names a window that could be promised.
- **Money.** A batch holds some of the wallet's credit, is charged for each answer, and returns the
  rest. Lines that fail or do not run are free. `max_cost_usd` caps the bill.
"""
_TAGS = {
    "Files": "Uploads of requests, and the result files of batches.",
    "Batches": "Run a file by a deadline, as best effort or as a promise.",
    "Single requests": "Call and wait for one answer, or leave it to finish by a deadline.",
    "Models": "What is served, and its rates.",
    "Quotes": "A file's cost and finish in each tier, and whether that can be promised.",
    "Wallet": "Prepaid credit, its ledger, and card payments.",
    "Usage": "What was answered and charged.",
    "Webhooks": "Signed calls to your own URL when a batch or a background response ends.",
}

SPECTACULAR_SETTINGS = {
    "TITLE": "InferenceFlow",
    "VERSION": "v1",
    "DESCRIPTION": _DESCRIPTION,
    "TAGS": [{"name": name, "description": text} for name, text in _TAGS.items()],
    "OAS_VERSION": "3.1.0",
    "SORT_OPERATIONS": False,
    "COMPONENT_SPLIT_REQUEST": True,
    "POSTPROCESSING_HOOKS": [],  # Choices stay beside their field, not in components of their own.
    "ENUM_GENERATE_CHOICE_DESCRIPTION": False,
}
