"""What is checked of every page in a browser."""

from urllib.parse import urlsplit

from tests.waiting import wait_until

DESKTOP = {"width": 1440, "height": 900}
PHONE = {"width": 375, "height": 740}
LOOPBACK = {"127.0.0.1", "localhost", "::1"}


def watch(page):
    """A list that gathers the page's faults. A request for another host is refused, not sent."""
    faults = []

    def refuse(route):
        faults.append(f"asked another host for {route.request.url}")
        route.abort("aborted")

    def note_failure(request):
        if request.failure != "net::ERR_ABORTED":  # As is whatever a navigation cuts short.
            faults.append(f"{request.failure} for {request.url}")

    def note_status(response):
        if response.status >= 400:
            faults.append(f"{response.status} for {response.url}")

    def note_violation(message):
        if "Content Security Policy" in message.text:
            faults.append(f"{message.text} on {page.url}")

    page.on("console", note_violation)
    page.route(lambda url: urlsplit(url).hostname not in LOOPBACK, refuse)
    page.on("requestfailed", note_failure)
    page.on("response", note_status)
    page.on("pageerror", lambda error: faults.append(f"{error} on {page.url}"))
    return faults


def assert_fits_a_phone(page):
    """Leaves the page at phone width. A wide table may scroll inside a box of its own."""
    page.set_viewport_size(PHONE)
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def width():
        return page.evaluate("document.documentElement.scrollWidth")

    fits = wait_until(lambda: width() <= PHONE["width"], 10)  # The theme animates a resize.
    assert fits, f"{page.url} scrolls sideways: it is {width()} pixels wide"
