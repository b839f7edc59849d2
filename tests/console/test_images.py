"""Images in the console: from an upload to a table, and beside their answers."""

import csv
import gzip
import io
import re

import pytest
from PIL import Image

from scheduling.files.store import delete_file
from scheduling.models import StoredFile
from tests.console.pages import answer, draft, run_steps, signed_in, submit, table_of, upload
from tests.factories import jsonl, make_customer, make_vision_model
from tests.images import image_line, pdf, pdf_part, picture, zipped
from tests.scheduling.conftest import TIERS
from workers.messages import Feature

pytestmark = pytest.mark.django_db(transaction=True)  # Previews are made in other threads.


@pytest.fixture
def worker(harness):
    return harness.start_worker(
        model=make_vision_model(tiers=TIERS).name, features=[Feature.IMAGES]
    )


def images_on(page):
    return re.findall(r'<img src="(/batches/[^"]+)"', page.text)


def colour_at(browser, url):
    """The strongest of red, green and blue, or None if there is no preview."""
    reply = browser.get(url)
    if reply.status_code == 302:
        return None
    pixel = Image.open(io.BytesIO(reply.content)).getpixel((5, 5))
    return "rgb"[pixel.index(max(pixel))]


def test_a_table_and_its_images_come_back_with_answers(
    browser, customer, harness, worker, tmp_path
):
    (on_server := tmp_path / "secret.png").write_bytes(picture("lime"))
    table = f"id,scan\n1,<b>.png\n2,{on_server}\n3,b.pdf\n4,<b>.png\n".encode()
    files = {"scans.csv": table, "<b>.png": picture("red"), "b.pdf": pdf("blue")}
    page = upload(browser, customer, zipped(files), "scans.zip")
    assert 'value="seeing" selected' in browser.get(page).text

    job = submit(browser, harness, draft(browser, customer, page, model="seeing", prompt="What?"))
    answer(harness, worker, lambda parts: f"{len(parts)} parts")

    rows = csv.DictReader(io.StringIO(table_of(browser, customer, job).getvalue().decode()))
    results = [row["answer"] or row["error"][:26] for row in rows]
    assert results == ["2 parts", "Not sent: there is no file", "2 parts", "2 parts"]
    page = browser.get(f"/batches/{job}")
    assert ("&lt;b&gt;.png</figcaption>" in page.text, "<b>" in page.text) == (True, False)
    assert [colour_at(browser, url) for url in images_on(page)] == ["r", "b", "r"]
    assert StoredFile.objects.filter(purpose="vision", images_of=None).count() == 1  # The repeat.

    url = images_on(page)[0]
    assert signed_in(make_customer("other")).get(url).status_code == 404
    delete_file(customer.tenant, job.input_file.public_id)
    assert browser.get(url).status_code == 404


@pytest.mark.parametrize(
    ("save", "colours"), [(bytes, ["r", "b", None, "g"]), (gzip.compress, [None] * 4)]
)
def test_a_large_files_images_are_found_by_its_index(
    browser, customer, harness, worker, settings, save, colours
):
    settings.LARGE_FILE_BYTES = 500
    lines = [
        image_line("two", picture("red"), pdf_part(pdf("blue", "red"))),
        image_line("none"),
        image_line("broken", b"not an image"),
        image_line("one", picture("lime")),
    ]
    job = harness.submit(customer, save(b"\xef\xbb\xbf" + jsonl(lines).replace(b"\n", b"\r\n\n")))
    harness.run_background_tasks()
    harness.run(worker)

    browser.get(f"/batches/{job}")
    run_steps(customer)

    page = browser.get(f"/batches/{job}")
    assert [colour_at(browser, url) for url in images_on(page)] == colours
