"""What a customer puts in a header is never decoded by their rules, or sent back as a header."""

import io
from unittest import mock
from wsgiref.util import setup_testing_defaults

import pytest
from django.core.files.base import ContentFile

from inferenceflow.wsgi import application
from scheduling.files.store import save_upload
from tests.factories import make_customer

FORM = (
    b'--b;1\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    b'--b;1\r\nContent-Disposition: form-data; name="file"; filename="a"%s\r\n\r\n{}\r\n--b;1--\r\n'
)


@pytest.fixture
def customer(transactional_db):
    return make_customer()


def status_of(customer, method, content_type, body=b""):
    """Through the WSGI application, which Django's test client passes by."""
    environ = {
        "REQUEST_METHOD": method,
        "PATH_INFO": "/v1/files",
        "QUERY_STRING": "purpose=%FF",
        "CONTENT_TYPE": content_type,
        "CONTENT_LENGTH": str(len(body)),
        "HTTP_AUTHORIZATION": f"Bearer {customer.secret}",
        "wsgi.input": io.BytesIO(body),
    }
    setup_testing_defaults(environ)
    start_response = mock.Mock()
    application(environ, start_response).close()
    return int(start_response.call_args.args[0][:3])


@pytest.mark.parametrize("parameter", ["charset=zlib", "charset=idna", "a*=zlib''%41", 'a="'])
def test_no_parameter_of_a_content_type_crashes_a_request(customer, parameter):
    form = f'multipart/form-data; boundary="b;1"; {parameter}'

    assert status_of(customer, "GET", f"application/json; {parameter}") == 200
    assert status_of(customer, "POST", form, FORM % b"") == 200
    assert status_of(customer, "POST", form, FORM % f"; {parameter}".encode()) in (200, 400)


@pytest.mark.parametrize("name", ['a"; x="b.html', "a\r\nSet-Cookie: b", "é\\<b>.svg", "\u202e"])
def test_a_files_name_stays_a_name(client, customer, name):
    file = save_upload(customer.tenant, ContentFile(b"<script>"), filename=name)
    key = {"Authorization": f"Bearer {customer.secret}"}

    response = client.get(f"/v1/files/{file}/content", headers=key)

    assert response.getvalue() == b"<script>"
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    disposition = response.headers["Content-Disposition"]
    assert disposition.startswith("attachment; filename")
    assert disposition.isascii()
    assert disposition.isprintable()
    assert disposition.replace('\\"', "").count('"') in (0, 2)
