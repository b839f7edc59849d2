"""Calls on bare sockets, which can stop halfway."""

import http.client
import json
import socket
from urllib.parse import urlsplit


def open_call(url, method, path, secret=None, body=b"", **headers):
    """Send a request's head and `body`, which may be only the start of it."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers = {"Host": "127.0.0.1"} | headers
    if secret:
        headers["Authorization"] = f"Bearer {secret}"
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    call = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)
    call.sendall(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + body)
    return call


def reply_to(call):
    """The status and the JSON body of the reply."""
    with call, http.client.HTTPResponse(call) as response:
        response.begin()
        return response.status, json.load(response)


def refusal_of(call):
    status, body = reply_to(call)
    return status, body["error"]["code"]
