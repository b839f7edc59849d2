import io
from unittest import mock
from wsgiref.util import setup_testing_defaults

import openai
import pytest
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart

from inferenceflow.api.files import FORM_BYTES
from inferenceflow.wsgi import application
from scheduling.models import StoredFile
from tests.api.calls import LINE, error_of, upload


def test_a_file_is_uploaded_read_and_deleted(sdk):
    file = upload(sdk, ("données.jsonl", LINE))

    assert (file.filename, file.bytes, file.purpose) == ("données.jsonl", len(LINE), "batch")
    assert sdk.files.wait_for_processing(file.id) == file
    assert sdk.files.content(file.id).content == LINE
    assert sdk.files.delete(file.id).deleted
    for call in (sdk.files.retrieve, sdk.files.content, sdk.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)
    assert sdk.files.list().data == []


def test_a_download_is_an_attachment_whatever_its_name(sdk):
    content = bytes(range(256)) * 20_000
    file = upload(sdk, ('"><b>.html', content))

    response = sdk.files.content(file.id).response

    assert response.content == content
    assert response.headers["Content-Length"] == str(len(content))
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert response.headers["Content-Disposition"].startswith("attachment;")


def test_a_file_may_be_empty_and_may_expire(sdk):
    file = upload(sdk, b"", expires_after={"anchor": "created_at", "seconds": 3600})

    assert file.bytes == 0
    assert file.expires_at - file.created_at == pytest.approx(3600, abs=1)


def test_an_expiry_that_is_left_blank_is_none(http):
    fields = {"purpose": "batch", "expires_after[anchor]": "", "expires_after[seconds]": ""}

    assert http.post("/files", files={"file": LINE}, data=fields).status_code == 200


def test_an_expiry_may_be_spelt_with_dots(http):
    fields = {"purpose": "batch", "expires_after.anchor": "created_at"}

    file = http.post("/files", files={"file": LINE}, data=fields | {"expires_after.seconds": 7200})
    half = http.post("/files", files={"file": LINE}, data=fields)

    assert file.json()["expires_at"] - file.json()["created_at"] == pytest.approx(7200, abs=1)
    assert error_of(half, 400)["param"] == "expires_after.seconds"


def test_files_are_paged_in_either_order_and_filtered(sdk):
    ids = [upload(sdk).id for _ in range(5)]

    assert [file.id for file in sdk.files.list(limit=2)] == ids[::-1]
    assert [file.id for file in sdk.files.list(limit=2, order="asc", purpose="batch")] == ids
    assert sdk.files.list(purpose="batch_output").data == []
    page = sdk.files.list(limit=2, after=ids[2])
    assert (page.first_id, page.last_id, page.has_more) == (ids[1], ids[0], False)


def test_files_can_be_deleted_while_paging_through_them(sdk):
    ids = [upload(sdk).id for _ in range(5)]

    assert [sdk.files.delete(file.id).id for file in sdk.files.list(limit=2)] == ids[::-1]


def test_a_bad_upload_names_its_parameter(http):
    file, batch = {"file": LINE}, {"purpose": "batch"}
    expiry = {"expires_after[anchor]": "created_at"}
    for files, fields, param in [
        (file, {}, "purpose"),
        (file, {"purpose": "fine-tune"}, "purpose"),
        ({"other": LINE}, batch, "file"),
        ({"file": (None, LINE)}, batch, "file"),
        (file, batch | expiry, "expires_after.seconds"),
        (file, batch | expiry | {"expires_after[seconds]": "59"}, "expires_after.seconds"),
        (file, batch | {"expires_after": "3600"}, "expires_after"),
    ]:
        assert error_of(http.post("/files", files=files, data=fields), 400)["param"] == param
    assert not StoredFile.objects.exists()


def test_a_malformed_form_is_refused(http):
    def post(body, content_type="multipart/form-data; boundary=b"):
        return http.post("/files", content=body, headers={"Content-Type": content_type})

    error_of(post(form()[:-20]), 400)
    error_of(post(form(), "multipart/form-data"), 400)
    error_of(post(form(b'filename="' + b"n" * 5000 + b'"')), 400)
    error_of(http.post("/files", files=[("file", LINE)] * 2, data={"purpose": "batch"}), 400)
    error_of(http.post("/files", files={"file": LINE}, data={"purpose": "x" * 2**21}), 413)
    assert "multipart/form-data" in error_of(http.post("/files", json={}), 415)["message"]
    assert not StoredFile.objects.exists()


def test_no_file_name_breaks_an_upload_or_its_download(http):
    for name in [
        b'filename="a\x00b"',
        b'filename="\xff\xfe"',
        b'filename="../../etc/passwd"',
        b'filename="' + b"n" * 400 + b'"',
        b"filename*=utf-8''a%0D%0AX-Injected%3A%201",
        b"filename*=unicode_escape''a%5Cud800",
        b"filename*=no-such-codec''%41",
    ]:
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        response = http.post("/files", content=form(name), headers=headers)
        if response.is_success:
            download = http.get(f"/files/{response.json()['id']}/content")
            assert download.content == LINE
            assert "X-Injected" not in download.headers
        else:
            error_of(response, 400)


def test_the_size_limit_is_exact(sdk, settings):
    settings.MAX_FILE_BYTES = 1000

    assert upload(sdk, b"x" * 1000).bytes == 1000
    with pytest.raises(openai.APIStatusError) as refusal:
        upload(sdk, b"x" * 1001)
    assert error_of(refusal.value.response, 413)["code"] == "file_too_large"


def test_an_oversized_upload_is_refused_unread(customer, settings):
    settings.MAX_FILE_BYTES = 1000

    response, bytes_read = post_upload(customer, 10**6, CONTENT_LENGTH=str(10**6))

    assert (response.status_code, bytes_read) == (413, 0)


def test_a_chunked_upload_is_read_up_to_the_limit(customer, settings):
    settings.MAX_FILE_BYTES = 200_000
    chunked = {"HTTP_TRANSFER_ENCODING": "chunked", "wsgi.input_terminated": True}

    response, _ = post_upload(customer, 200_000, **chunked)
    assert response.data["bytes"] == 200_000

    response, bytes_read = post_upload(customer, 10**6, **chunked)
    assert (response.status_code, bytes_read) == (413, 200_000 + FORM_BYTES + 1)


def test_a_server_that_cannot_read_chunks_asks_for_a_length(customer):
    response, _ = post_upload(customer, 10, HTTP_TRANSFER_ENCODING="chunked")

    assert (response.status_code, response.data["error"]["code"]) == (411, "length_required")


def form(filename=b'filename="a"'):
    return (
        b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
        b'--b\r\nContent-Disposition: form-data; name="file"; %s\r\n\r\n%s\r\n--b--\r\n'
    ) % (filename, LINE)


def post_upload(customer, size, **environ):
    """As a WSGI server would, so that the test can see how much of the body was read."""
    fields = {"purpose": "batch", "file": io.BytesIO(b"x" * size)}
    body = io.BytesIO(encode_multipart(BOUNDARY, fields))
    environ |= {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": "/v1/files",
        "CONTENT_TYPE": MULTIPART_CONTENT,
        "HTTP_AUTHORIZATION": f"Bearer {customer.secret}",
        "wsgi.input": body,
    }
    setup_testing_defaults(environ)
    response = application(environ, mock.Mock())
    response.close()
    return response, body.tell()
