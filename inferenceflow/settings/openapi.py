"""The API's OpenAPI document."""

SPECTACULAR_SETTINGS = {
    "TITLE": "InferenceFlow",
    "VERSION": "v1",
    "DESCRIPTION": (
        "OpenAI's Files and Batches API, with deadlines and a prepaid wallet. Times are Unix "
        "seconds, and amounts are integers of micro-USD (1,000,000 is one dollar)."
    ),
    "OAS_VERSION": "3.1.0",
    "SORT_OPERATIONS": False,
    "COMPONENT_SPLIT_REQUEST": True,
    "POSTPROCESSING_HOOKS": [],  # Choices stay beside their field, not in components of their own.
    "ENUM_GENERATE_CHOICE_DESCRIPTION": False,
}
