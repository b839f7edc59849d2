"""The documentation site, built strictly and served under a prefix, as a static host would."""

import functools
import json
import os
import re
import shutil
import subprocess
import sysconfig
import threading
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import pytest
from playwright.sync_api import expect

from tests.browser.pages import LOOPBACK, PHONE, assert_fits_a_phone

ROOT = Path(__file__).parents[2]
ARTICLE = "blog/what-a-deadline-buys/"
DIAGRAMS = ("batching", "on-time", "promise")
TARGETS = """[...document.querySelectorAll('[href], [src], [property="og:image"]')]
    .map(e => e.getAttribute('href') ?? e.getAttribute('src') ?? e.content)"""


@dataclass
class Site:
    folder: Path
    url: str

    def file_of(self, url):
        path = self.folder / unquote(url.removeprefix(self.url))
        return path / "index.html" if url.endswith("/") else path


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def build(folder, url):
    shutil.copytree(ROOT / "docs", folder / "docs")
    shutil.copy(ROOT / "mkdocs.yml", folder)
    command = [Path(sysconfig.get_path("scripts"), "zensical"), "build", "--strict"]
    env = os.environ | {"SITE_URL": url}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Site(folder / "site", url)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    handler = functools.partial(QuietHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        site = build(folder, f"http://127.0.0.1:{server.server_port}/site/")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield site
        server.shutdown()


def test_every_page_is_in_the_navigation():
    listed = set(re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(), re.M))

    assert {page.name for page in (ROOT / "docs").glob("*.md")} - listed == set()


def test_every_page_fits_a_phone_and_has_no_broken_link_anchor_or_asset(site, page):
    anchors, links = {}, set()
    page.set_viewport_size(PHONE)
    for path in site.folder.rglob("index.html"):
        url = site.url + str(path.relative_to(site.folder)).removesuffix("index.html")
        page.goto(url)
        assert_fits_a_phone(page)
        assert page.evaluate("[...document.images].filter(i => !i.naturalWidth).length") == 0, url
        anchors[url] = set(page.evaluate("[...document.querySelectorAll('[id]')].map(e => e.id)"))
        links |= {(url, urljoin(url, target)) for target in page.evaluate(TARGETS)}

    def is_broken(link):
        url, anchor = urldefrag(link)
        url += "/" if f"{url}/" in anchors else ""
        is_there = url.startswith(site.url) and site.file_of(url).is_file()
        return not is_there or (anchor and unquote(anchor) not in anchors[url])

    assert {site.url, f"{site.url}blog/", site.url + ARTICLE} < set(anchors)
    ours = [(url, link) for url, link in links if urlsplit(link).hostname in LOOPBACK]
    assert sorted((url, link) for url, link in ours if is_broken(link)) == []


def test_the_blog_leads_to_an_article_that_describes_itself(site, page):
    page.goto(f"{site.url}blog/")
    page.get_by_role("link", name="Continue reading").click()
    page.wait_for_url(site.url + ARTICLE)

    def meta(name):
        return page.locator(f"meta[property='{name}']").get_attribute("content")

    data = json.loads(page.locator("script[type='application/ld+json']").text_content())
    assert page.locator("link[rel=canonical]").get_attribute("href") == page.url
    assert (meta("og:type"), meta("og:url")) == ("article", page.url)
    assert (data["@type"], data["datePublished"]) == ("BlogPosting", "2026-12-25")
    assert (data["headline"], data["image"]) == (meta("og:title"), meta("og:image"))
    assert data["author"] == {"@type": "Organization", "name": "InferenceFlow", "url": site.url}
    for text in ("December 25, 2026", f"{data['timeRequired'].strip('PTM')} min read"):
        expect(page.get_by_text(text)).to_be_visible()


@pytest.mark.parametrize("name", DIAGRAMS)
def test_a_diagram_is_described_readable_on_a_phone_and_has_a_dark_mode(site, page, name):
    page.set_viewport_size(PHONE)
    page.goto(site.url + ARTICLE)
    image = page.locator(f"img[src$='/{name}.svg']")
    assert len(image.get_attribute("alt")) > 80
    shown_width = image.bounding_box()["width"]

    page.goto(f"{site.url}blog/images/{name}.svg")
    scale = shown_width / page.evaluate("document.documentElement.viewBox.baseVal.width")
    texts = page.locator("text")
    style = "(texts, name) => texts.map(text => getComputedStyle(text)[name])"
    light = texts.evaluate_all(style, "fill")
    page.emulate_media(color_scheme="dark")

    assert all(page.locator(f"svg > {part}").text_content() for part in ("title", "desc"))
    assert min(float(size[:-2]) for size in texts.evaluate_all(style, "fontSize")) * scale >= 12
    assert set(light).isdisjoint(texts.evaluate_all(style, "fill"))


def test_the_search_finds_a_setting(site, page):
    page.goto(site.url)
    page.locator(".md-search__button").click()
    page.locator("input[role=combobox]").fill("HOST_MAX_SLOTS")  # It comes with the index.

    expect(page.locator("a[href*='settings/'][href$='#workers-and-timers']")).to_be_visible()


def test_without_an_address_it_invents_none(tmp_path):
    head = (build(tmp_path, "").folder / ARTICLE / "index.html").read_text().partition("<body")[0]

    assert '<link rel="canonical" href="./">' in head
    assert re.findall(r"https?://(?!schema\.org|www\.w3\.org)[^\"]*", head) == []
