"""Small images and PDFs that go past a limit, built from raw bytes."""

import struct
import zlib
from collections.abc import Sequence


def pdf_of(
    content: bytes = b"",
    *,
    pages: int = 1,
    page: bytes = b"",
    root: bytes = b"",
    more: Sequence[bytes] = (),
    trailer: bytes = b"",
) -> bytes:
    """Equal pages of 72 by 36 points, unless `page` says otherwise. `more` start at object 5."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%s>>" % root,
        b"<</Type/Pages/Kids[%s]/Count %d>>" % (b"3 0 R " * pages, pages),
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 72 36]/Contents 4 0 R%s>>" % page,
        _stream(zlib.compress(content, 1)),
        *more,
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, 1))
    return b"%%PDF-1.4\n%strailer\n<</Root 1 0 R%s>>\n%%%%EOF" % (body, trailer)


def billion_pixel_png() -> bytes:
    """A sound, black PNG of 40,000 by 25,000 pixels, in 122 KB."""

    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">IIB4x", 40_000, 25_000, 1)
    rows = b"IDAT" + _deflated(bytes(1 + 40_000 // 8) * 200, times=125)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, rows, b"IEND")))


def billion_pixel_pdf() -> bytes:
    image = b"/Subtype/Image/Width 40000/Height 25000/ColorSpace/DeviceGray/BitsPerComponent 1"
    rows = _stream(_deflated(bytes(40_000 // 8) * 200, times=125), image)
    return pdf_of(b"/X Do", page=b"/Resources<</XObject<</X 5 0 R>>>>", more=[rows])


def encrypted_pdf() -> bytes:
    cipher = b"<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32)
    return pdf_of(more=[cipher], trailer=b"/Encrypt 5 0 R/ID[(a)(a)]")


def slow_pdf() -> bytes:
    """It paints a large page 200,000 times."""
    return pdf_of(b"0 0 9999 9999 re f\n" * 200_000, page=b"/MediaBox[0 0 2000 2000]")


def swelling_pdf(mebibytes: int) -> bytes:
    """Its page unpacks to so many spaces."""
    return pdf_of(page=b"/Contents 5 0 R", more=[_stream(_deflated(b" " * 2**20, mebibytes))])


def _stream(packed: bytes, fields: bytes = b"") -> bytes:
    start = b"<</Length %d/Filter/FlateDecode%s>>" % (len(packed), fields)
    return b"%sstream\n%s\nendstream" % (start, packed)


def _deflated(block: bytes, times: int) -> bytes:
    """`block * times` in zlib's format, at the cost of compressing one block."""
    packer, checksum = zlib.compressobj(wbits=-zlib.MAX_WBITS), 1
    packed = packer.compress(block) + packer.flush(zlib.Z_FULL_FLUSH)
    for _ in range(times):
        checksum = zlib.adler32(block, checksum)
    return b"\x78\x9c" + packed * times + packer.flush() + checksum.to_bytes(4)
