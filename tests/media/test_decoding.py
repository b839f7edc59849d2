"""Files as people have them, and files made to hurt, through a real decoder process."""

import base64
import io
import struct
import threading
import zipfile
from contextlib import ExitStack

import pytest
from PIL import ExifTags, Image, ImageOps

from billing.errors import BusyError
from experiments.benchmarks import bad_files
from experiments.benchmarks.bad_files import pdf_of
from scheduling.media import sandbox, turns
from scheduling.media.protocol import Limits, Task
from scheduling.prompts.errors import RequestError
from scheduling.prompts.vision import Fixed
from tests.images import noise, pdf, saved, zipped

RED, BLUE, WHITE, BLACK = (255, 0, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)
LIMITS = {"pixels": 2**26, "images": 100, "tokens": 1000, "cpu_seconds": 5}


def decode(content, is_base64=False, **limits):
    limits = Limits(**LIMITS | limits)
    task = Task(content=content, is_base64=is_base64, vision=Fixed(count=1), limits=limits)
    pages = sandbox.decode(task)
    images = [Image.open(io.BytesIO(page.content)) for page in pages]
    assert [(each.size, each.get_format_mimetype()) for each in images] == [
        (page.size, page.media_type) for page in pages
    ]
    assert not any(image.getexif() for image in images)
    return images


def refusal(content, **options):
    with pytest.raises(RequestError) as raised:
        decode(content, **options)
    return raised.value


def halves(left=RED, right=BLUE, mode="RGB", size=(80, 40)):
    image = Image.new(mode, size, right)
    image.paste(Image.new(mode, (size[0] // 2, size[1]), left))
    return image


def assert_halves(image, left=RED, right=BLUE, size=(80, 40)):
    assert image.size == size
    seen = [image.convert("RGB").getpixel((size[0] * n // 4, size[1] // 2)) for n in (1, 3)]
    assert seen == [pytest.approx(left, abs=12), pytest.approx(right, abs=12)]


def exif_of(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"])
def test_each_format_is_read(kind):
    (image,) = decode(saved(halves(), kind))
    assert_halves(image)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_upright(kind):
    for orientation in range(1, 9):
        stored = halves()
        stored.getexif().update(exif_of({6: 8, 8: 6}.get(orientation, orientation)))
        content = saved(ImageOps.exif_transpose(stored), kind, exif=exif_of(orientation))
        assert_halves(decode(content)[0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_odd_exif_data_does_not_spoil_a_photo(kind):
    turned = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_for_a_number = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + text_for_a_number + bytes(4)
    sideways = halves().transpose(Image.Transpose.ROTATE_90)
    assert_halves(decode(saved(sideways, kind, exif=odd))[0])

    for unreadable in (b"Exif\0\0II*\0", b"Exif\0\0not tags"):
        (image,) = decode(saved(halves(), kind, exif=unreadable))
        assert_halves(image)
        assert "exif" not in image.info


def test_a_large_photo_is_turned_and_scaled_to_what_the_model_uses():
    sideways = halves(size=(4400, 1100)).transpose(Image.Transpose.ROTATE_90)
    assert_halves(decode(saved(sideways, "JPEG", exif=exif_of(6)))[0], size=(2048, 512))


@pytest.mark.parametrize(
    ("image", "kind", "left", "right"),
    [
        (halves().convert("CMYK"), "JPEG", RED, BLUE),
        (halves().convert("CMYK"), "TIFF", RED, BLUE),
        (halves().convert("P"), "PNG", RED, BLUE),
        (halves(0, 1, "1"), "TIFF", BLACK, WHITE),
        (halves(0x4000, 0xC000, "I;16"), "PNG", (64,) * 3, (191,) * 3),
        (halves(0x4000, 0xC000, "I;16"), "TIFF", (64,) * 3, (191,) * 3),
        (halves(0x4040, 0xC0C0, "I;16B"), "TIFF", (64,) * 3, (191,) * 3),
        (halves((*RED, 255), (*BLACK, 0), "RGBA"), "PNG", RED, WHITE),
        (halves((*RED, 255), (*BLACK, 0), "RGBA"), "WEBP", RED, WHITE),
        (halves((*RED, 255), (*BLACK, 0), "RGBA"), "GIF", RED, WHITE),
        (halves((0, 255), (0, 0), "LA"), "PNG", BLACK, WHITE),
        (halves((*WHITE, 255), (*BLACK, 0), "RGBA"), "PNG", WHITE, BLACK),
    ],
)
def test_colours_are_what_a_viewer_shows(image, kind, left, right):
    assert_halves(decode(saved(image, kind))[0], left, right)


@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [
        ((204, 98), 1, (80, 83)),
        ((200, 400), 1, (160, 40)),
        ((204, 98), 6, (83, 80)),
        ((300, 300), 1, (80, 40)),
        ((300, 1), 1, (80, 40)),
    ],
)
def test_a_fax_has_the_shape_of_its_paper(dpi, orientation, size):
    fax = saved(halves(0, 1, "1"), "TIFF", dpi=dpi, exif=exif_of(orientation))
    assert decode(fax)[0].size == size


def test_a_16_bit_scan_whose_zero_is_white_is_not_a_negative():
    black, white = (struct.pack("<HHII", 262, 3, 1, zero_is) for zero_is in (1, 0))
    scan = saved(halves(0, 0xFFFF, "I;16"), "TIFF").replace(black, white)
    assert_halves(decode(scan)[0], WHITE, BLACK)


def test_a_tiff_has_pages_but_a_phones_jpeg_has_one():
    others = {"save_all": True, "append_images": [halves(BLUE, RED, size=(40, 80))]}
    first, second = decode(saved(halves(), "TIFF", compression="tiff_lzw", **others))
    assert_halves(first)
    assert_halves(second, BLUE, RED, (40, 80))

    (photo,) = decode(saved(halves(), "MPO", **others))
    assert_halves(photo)


def test_a_pdf_page_is_drawn_as_a_viewer_shows_it():
    paint = b"1 0 0 rg 0 0 36 36 re f"
    assert_halves(decode(b"\xef\xbb\xbf\n" + pdf_of(paint))[0], RED, WHITE, (150, 75))
    assert_halves(decode(pdf_of(paint, page=b"/Rotate 180"))[0], WHITE, RED, (150, 75))
    assert decode(pdf_of(paint, page=b"/Rotate 90"))[0].size == (75, 150)
    assert decode(pdf_of(page=b"/MediaBox[0 0 14400 7200]"))[0].size == (2048, 1024)


def test_an_image_that_mentions_a_pdf_is_still_an_image():
    assert_halves(decode(saved(halves(), "JPEG", comment="Made from %PDF-1.4"))[0])


def test_a_pdf_forms_fields_are_filled_in():
    field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(n)/V(MM)/Rect[0 0 72 36]/DA(/Helv 30 Tf 0 g)>>"
    form = b"/AcroForm<</Fields[5 0 R]/NeedAppearances true>>"
    (page,) = decode(pdf_of(page=b"/Annots[5 0 R]", root=form, more=[field]))
    assert sum(page.convert("L").histogram()[:50]) > 500


def test_base64_is_read_as_programs_write_it():
    content = noise((21, 20))
    for text in (
        base64.encodebytes(content),
        base64.urlsafe_b64encode(content).rstrip(b"="),
        base64.b64encode(content).replace(b"+", b"%2B").replace(b"=", b"%3D"),
    ):
        assert decode(text, is_base64=True)[0].tobytes() == decode(content)[0].tobytes()
    assert ".decode()" in str(refusal(str(base64.b64encode(content)).encode(), is_base64=True))


REFUSED = {
    "empty": (b"", "empty_image_file", "empty"),
    "text": (b"Hello", "invalid_image_format", "neither an image nor a PDF"),
    "heic": (b"\0\0\0\x18ftypheic" + bytes(99), "invalid_image_format", "HEIC"),
    "svg": (b'<?xml version="1.0"?><svg/>', "invalid_image_format", "SVG"),
    "zipped pdfs": (
        zipped({"a.pdf": pdf("red"), "b.pdf": pdf("blue")}, zipfile.ZIP_STORED),
        "invalid_image_format",
        "ZIP",
    ),
    "postscript": (saved(halves(), "EPS"), "invalid_image_format", "neither"),
    "animation": (
        saved(halves(), "GIF", save_all=True, append_images=[halves(BLUE, RED)]),
        "invalid_image_format",
        "animation",
    ),
    "floats": (saved(halves(0, 1, "F"), "TIFF"), "invalid_image_mode", "32-bit"),
    "cut png": (noise((50, 50))[:4000], "invalid_image", "cut short"),
    "cut jpeg": (saved(halves(), "JPEG")[:-40], "invalid_image", "cut short"),
    "cut pdf": (pdf("red")[:300], "invalid_pdf", "damaged"),
    "password": (bad_files.encrypted_pdf(), "encrypted_pdf", "password"),
    "pixels": (bad_files.billion_pixel_png(), "image_too_large", "40,000 by 25,000"),
    "pixels in a pdf": (bad_files.billion_pixel_pdf(), "image_too_large", "40,000 by 25,000"),
    "pages": (pdf_of(pages=101), "too_many_images", "at least 101"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name):
    content, code, cause = REFUSED[name]
    error = refusal(content)
    assert (error.code, cause in str(error)) == (code, True), error


def test_a_pdf_that_takes_too_long_ends_only_its_decoder():
    assert refusal(bad_files.slow_pdf(), cpu_seconds=0.2).code == "image_too_complex"
    assert_halves(decode(saved(halves()))[0])


def test_a_pdf_that_unpacks_past_a_decoders_memory_is_refused():
    error = refusal(bad_files.swelling_pdf(600), pixels=1)
    assert "too much memory" in str(error)


def test_a_tenant_whose_files_are_slow_cannot_hold_every_thread(monkeypatch):
    with ExitStack() as held:
        for _ in range(turns.MAX_TURNS - 1):
            held.enter_context(turns.decoding_turn(1))
        with ExitStack() as last:
            last.enter_context(turns.decoding_turn(1))
            threading.Timer(0.05, last.pop_all().close).start()
        held.enter_context(turns.decoding_turn(1))  # It waits for the turn that ends.

        monkeypatch.setattr(turns, "_STALLED_SECONDS", 0)
        with pytest.raises(BusyError):
            held.enter_context(turns.decoding_turn(1))
        held.enter_context(turns.decoding_turn(2))
