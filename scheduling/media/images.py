"""Read an image file's pages with Pillow, as a viewer shows them. Runs in a decoder process."""

import io
import struct
from contextlib import suppress

from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from scheduling.media.protocol import Limits, Page
from scheduling.prompts.errors import RequestError
from scheduling.prompts.vision import Size

# Pillow reads many more, some of them through other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF")
_USE = "send a JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or PDF"
_OTHER_FORMATS = {
    b"ftyphei": "HEIC",
    b"ftypmif1": "HEIC",
    b"<svg": "SVG",
    b"<html": "a web page",
    b"PK\x03\x04": "a ZIP archive or an Office document",
}
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the tags, and fails on an odd one.
_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_MAX_UNCHANGED_BYTES = _MAX_PNG_BYTES = 2**20
_JPEG_QUALITY = 90
_NEARLY_WHITE = 240
_MAX_STRETCH = 4  # A resolution that asks for more is taken for a mistake.

Image.MAX_IMAGE_PIXELS = None  # `Limits` has the check, with a message that gives the size.


class ImageFile:
    def __init__(self, content: bytes, limits: Limits) -> None:
        self._content, self._limits = content, limits
        try:
            self._image = Image.open(io.BytesIO(content), formats=_FORMATS)
        except UnidentifiedImageError:
            raise _unknown_format(content) from None
        limits.check_pixels(*self._image.size)
        self._frames = self._find_frames()

    def __len__(self) -> int:
        return len(self._frames)

    def close(self) -> None:
        self._image.close()

    def size(self, index: int) -> Size:
        image = self._seek(index)
        if image.format == "TIFF":  # Pillow turns it itself.
            return _with_square_pixels(image) if image.mode == "1" else image.size
        return (image.height, image.width) if _orientation(image) in _QUARTER_TURNS else image.size

    def page(self, index: int, size: Size) -> Page:
        image = self._seek(index)
        if self._is_ready(size):
            image.load()  # This finds out whether it is damaged.
            return Page(size, f"image/{image.format}".lower(), self._content)
        is_photo = image.format in ("JPEG", "MPO", "AVIF")
        image.draft(None, size[::-1] if _orientation(image) in _QUARTER_TURNS else size)
        image.load()  # A TIFF is now upright, and has no orientation.
        turn = _TURNS.get(_orientation(image))
        upright = _in_plain_colours(image if turn is None else image.transpose(turn))
        resized = upright.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
        if is_photo:
            return as_jpeg(resized, subsampling="4:2:0")
        png = _encode(resized, "PNG", compress_level=2)
        return png if len(png.content) <= _MAX_PNG_BYTES else as_jpeg(resized)

    def _seek(self, index: int) -> Image.Image:
        self._image.seek(self._frames[index])
        self._limits.check_pixels(*self._image.size)
        return self._image

    def _find_frames(self) -> list[int]:
        """The frames that are pages. A photo's further frames are previews or depth maps."""
        image = self._image
        if image.format != "TIFF":
            if image.format != "MPO" and getattr(image, "is_animated", False):
                message = "The image is an animation: send the frames that matter as images."
                raise RequestError(message, code="invalid_image_format")
            return [0]
        pages: list[int] = []
        with suppress(EOFError):
            while True:
                is_thumbnail = image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
                pages += [] if is_thumbnail else [image.tell()]
                self._limits.check_totals(images=len(pages))
                image.seek(image.tell() + 1)
        return pages or [0]

    def _is_ready(self, size: Size) -> bool:
        """Whether the file can be sent as it is. One with EXIF data may tell where it was taken."""
        image = self._image
        return (
            image.format in ("JPEG", "PNG")
            and image.mode in ("RGB", "L")
            and image.size == size
            and len(self._content) <= _MAX_UNCHANGED_BYTES
            and not image.getexif()
            and image.info.keys().isdisjoint(("exif", "transparency", "xmp"))
        )


def as_jpeg(image: Image.Image, subsampling: str = "4:4:4") -> Page:
    """By default with colour at full resolution, which keeps coloured text sharp."""
    return _encode(image, "JPEG", quality=_JPEG_QUALITY, subsampling=subsampling)


def _encode(image: Image.Image, kind: str, **options: object) -> Page:
    image.info.clear()
    image.save(content := io.BytesIO(), kind, **options)
    return Page(image.size, f"image/{kind.lower()}", content.getvalue())


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, struct.error):  # A viewer ignores EXIF data that it cannot read.
        return None


def _with_square_pixels(fax: Image.Image) -> Size:
    """The size at which a fax has its paper's shape: it often has 204 by 98 dots per inch."""
    across, down = fax.info.get("dpi", (1, 1))
    if _orientation(fax) in _QUARTER_TURNS:
        across, down = down, across
    with suppress(TypeError, ValueError, ZeroDivisionError):
        if 1 / _MAX_STRETCH <= (ratio := float(across) / float(down)) <= _MAX_STRETCH:
            return round(fax.width / min(1, ratio)), round(fax.height * max(1, ratio))
    return fax.size


def _in_plain_colours(image: Image.Image) -> Image.Image:
    """The image as opaque RGB or grey. Pillow's `convert` alone would clip 16 bits to white."""
    if image.mode.startswith("I;16"):
        grey = image.convert("I").point(lambda value: value / 257).convert("L")
        # A TIFF may say that 0 is white, which Pillow heeds only up to 8 bits.
        scale = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
        return ImageOps.invert(grey) if scale == 0 else grey
    if image.mode in ("I", "F"):
        message = "The image has signed or 32-bit samples: save it with 8 or 16 bits."
        raise RequestError(message, code="invalid_image_mode")
    if image.has_transparency_data:
        return _flatten(image.convert("RGBA"))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
            image = shown or image
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _flatten(image: Image.Image) -> Image.Image:
    """The image on white, or on black if it is a white drawing, which would vanish."""
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    is_blank = not any(flat.convert("L").histogram()[:_NEARLY_WHITE])
    opacities = image.getchannel("A").histogram()
    if is_blank and opacities[0] and opacities[255]:
        flat.paste("black", (0, 0, *flat.size))
        flat.paste(image, mask=image)
    return flat


def _unknown_format(content: bytes) -> RequestError:
    kind = next((name for mark, name in _OTHER_FORMATS.items() if mark in content[:400]), None)
    cause = f"seems to be {kind}" if kind else "is damaged, or is neither an image nor a PDF"
    return RequestError(f"The file {cause}: {_USE}.", code="invalid_image_format")
