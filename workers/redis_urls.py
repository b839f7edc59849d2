"""Translates a Redis URL into a Celery broker URL, for the control plane and the workers.

Operators write redis-py's URLs. kombu reads the same text differently: it trusts any TLS
certificate, does not support `unix://`, and fails on any query parameter that is not its own.
"""

from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

_FALSE = ("0", "f", "false", "n", "no")  # redis-py's spellings of false.


def broker_url(redis_url: str) -> str:
    """The URL with which kombu reaches the same database as redis-py, with the same checks.

    Timeouts and other tuning in the query are left out: each Celery app sets its own.
    """
    url = urlsplit(redis_url)
    given = dict(parse_qsl(url.query))
    user = quote(unquote(url.username or "") or given.get("username", ""), safe="")
    password = quote(unquote(url.password or "") or given.get("password", ""), safe="")
    server = (f"{user}:{password}@" if user or password else "") + url.netloc.rpartition("@")[2]
    if url.scheme == "unix":
        query = f"?virtual_host={given['db']}" if "db" in given else ""
        return f"redis+socket://{server}{url.path}{query}"
    database = f"/{given['db']}" if "db" in given else url.path.rstrip("/")
    query = f"?{urlencode(_tls_options(given))}" if url.scheme == "rediss" else ""
    return f"{url.scheme}://{server}{database}{query}"


def _tls_options(given: dict[str, str]) -> dict[str, str]:
    options = {name: value for name, value in given.items() if name.startswith("ssl_")}
    if options.get("ssl_check_hostname", "").lower() in _FALSE:
        options["ssl_check_hostname"] = "false"
    return {"ssl_cert_reqs": "required"} | options
