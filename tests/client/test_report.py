import pytest

from inferenceflow.client import report

MESSAGE = {"type": "message", "content": [{"type": "output_text", "text": "Blue."}]}
THOUGHT = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hmm"}]}


@pytest.mark.parametrize(
    ("asked", "body", "shown"),
    [
        ("Sky?", {"output": [THOUGHT, MESSAGE], "status": "completed"}, "Blue."),
        (
            [{"role": "user", "content": [{"type": "input_text", "text": "Sky?"}]}],
            {"output": [MESSAGE], "status": "incomplete"},
            "Blue. [cut at the output limit]",
        ),
        (
            ["Sky?"],
            {"data": [{"embedding": [0.5] * 384}]},
            "[0.5000, 0.5000, 0.5000, 0.5000, ...] (384 dimensions)",
        ),
        ("Sky?", {"data": [{"embedding": "AAAA"}]}, "AAAA... (base64)"),
        ("Sky?", {"error": {"message": "Too long."}}, "Failed: Too long."),
    ],
)
def test_responses_and_embeddings_are_shown(asked, body, shown):
    outcome = {"custom_id": "a", "response": {"body": body}}

    assert report.exchange({"body": {"input": asked}}, outcome) == f"[a] Sky?\n    {shown}\n"
