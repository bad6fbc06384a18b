"""A picture in a prompt: a file's bytes, which can be compared, hashed and sent between processes."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO

from PIL import Image as Pillow
from PIL import ImageOps

from grpo_lab.core.errors import InputError

MAX_PIXELS = 64_000_000
THUMBNAIL = (320, 320)
TURNED = (5, 6, 7, 8)  # EXIF orientations that swap width and height


@dataclass(frozen=True, repr=False)
class Image:
    data: bytes

    @classmethod
    def of(cls, picture: Pillow.Image) -> "Image":
        file = BytesIO()
        picture.convert("RGBA" if picture.has_transparency_data else "RGB").save(file, "PNG")
        return cls(file.getvalue())

    def __repr__(self) -> str:
        return f"[image {self.digest[:12]}]"

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def size(self) -> tuple[int, int]:
        picture = self._opened()
        exif = Pillow.Exif()
        exif.load(picture.info.get("exif", b""))  # getexif would decode a whole PNG
        return picture.size[::-1] if exif.get(0x0112) in TURNED else picture.size

    def pixels(self) -> Pillow.Image:
        """Upright, and on white where it is transparent."""
        try:
            picture = ImageOps.exif_transpose(self._opened()).convert("RGBA")
        except (OSError, ValueError) as error:
            raise InputError(f"An image is damaged: {error}") from None
        return Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture).convert("RGB")

    def thumbnail(self) -> str:
        """As a data URL, for logs and pages."""
        picture, file = self.pixels(), BytesIO()
        picture.thumbnail(THUMBNAIL)
        picture.save(file, "WEBP")
        return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"

    def _opened(self) -> Pillow.Image:
        try:
            picture = Pillow.open(BytesIO(self.data), formats=["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
        except (OSError, Pillow.DecompressionBombError):
            raise InputError("An image cannot be read as PNG, JPEG, WebP, GIF, BMP or TIFF.") from None
        if picture.width * picture.height > MAX_PIXELS:
            raise InputError(f"An image is over the limit of {MAX_PIXELS // 10**6} million pixels.")
        return picture
