"""Draw a PDF's pages with PDFium, the renderer of Chrome. Runs in a decoder process."""

import pypdfium2
from PIL import Image
from pypdfium2 import raw

from scheduling.media.images import as_jpeg
from scheduling.media.protocol import Limits, Page
from scheduling.prompts.errors import RequestError
from scheduling.prompts.vision import Size

DOTS_PER_INCH = 150
MAX_PAGE_SIDE = 2048  # Pixels. A larger page is drawn at fewer dots per inch.
_POINTS_PER_INCH = 72


class PdfFile:
    def __init__(self, content: bytes, limits: Limits) -> None:
        self._limits = limits
        try:
            self._pdf = pypdfium2.PdfDocument(content)
        except pypdfium2.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                message = "The PDF is encrypted: save a copy that opens without a password."
                raise RequestError(message, code="encrypted_pdf") from None
            message = "The PDF is damaged, cut short or has no pages: save it again."
            raise RequestError(message, code="invalid_pdf") from None
        self._pdf.init_forms()  # Or a form's fields would be blank.

    def __len__(self) -> int:
        return len(self._pdf)

    def close(self) -> None:
        self._pdf.close()

    def size(self, index: int) -> Size:
        width, height = self._pdf.get_page_size(index)
        scale = min(DOTS_PER_INCH / _POINTS_PER_INCH, MAX_PAGE_SIDE / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))

    def page(self, index: int, size: Size) -> Page:
        page = self._pdf[index]
        # PDFium would leave out an image that it has no memory for, and say nothing.
        for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
            self._limits.check_pixels(*picture.get_px_size())
        image = page.render(scale=max(size) / max(page.get_size())).to_pil().convert("RGB")
        page.close()
        # PDFium rounds up, so its drawing may be a pixel larger. Cropping keeps the text sharp.
        if all(0 <= drawn - side <= 2 for drawn, side in zip(image.size, size, strict=True)):
            return as_jpeg(image.crop((0, 0, *size)))
        return as_jpeg(image.resize(size, Image.Resampling.LANCZOS))
