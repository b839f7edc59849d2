"""Calls and checks that the API's tests share."""

LINE = b'{"custom_id": "a", "body": {"model": "tiny", "prompt": "hello"}}\n'


def upload(sdk, content=LINE, **options):
    return sdk.files.create(file=content, purpose="batch", **options)


def batch_request(file_id, **changes):
    defaults = {"endpoint": "/v1/chat/completions", "completion_window": "1h"}
    return {"input_file_id": file_id, **defaults, **changes}


def create_batch(sdk, file=None, **options):
    return sdk.batches.create(**batch_request((file or upload(sdk)).id, **options))


def error_of(response, status):
    """The error of a response that has this status and OpenAI's shape."""
    assert response.status_code == status, response.content
    assert response.headers["Content-Type"] == "application/json"
    (error,) = response.json().values()
    assert response.json() == {"error": error}
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["message"]
    return error
