"""The lines of an export's example code that read an image file as `runtime/decode.py` does."""

from onchip.runtime import colour, deep
from onchip.runtime.preprocess import Preprocess

PICTURE = """\
content = pathlib.Path(path).read_bytes()
image = Image.open(io.BytesIO(content))
plain = image.mode[0] not in "IF" and not (image.format == "PNG" and content[24] == 16)
if image.format == "TIFF":
    bits, kinds = (image.tag_v2.get(tag, (1,)) for tag in (258, 339))
    plain &= max(bits) <= 8 and max(kinds) == 1 and len(bits) == len(image.getbands()) != 4
if not plain or (image.format != "MPO" and getattr(image, "is_animated", False)):
    raise ValueError("These lines read single 8-bit pictures. Export a bundle for this file.")
image = ImageOps.exif_transpose(image)
"""
ON_WHITE = """\
white = Image.new("RGBA", image.size, "white")
image = Image.alpha_composite(white, image.convert("RGBA")).convert("{mode}")"""
IN_SRGB = """\
rgba = image.convert("RGBA")
alpha = np.asarray(rgba)[..., 3:] / np.float32(255)
profile = io.BytesIO(image.info.get("icc_profile") or b"")
image = image if image.mode in ("L", "CMYK") else rgba.convert("RGB")
with contextlib.suppress(ImageCms.PyCMSError):  # Most files have no colour profile.
    image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), 0, "RGB")
rgb = np.asarray(image.convert("RGB"))
if alpha.min() < 1:
    drawn = rgb[(alpha[..., 0] > 0) | ~alpha.any()]
    unlike_a_mask = np.mean(alpha % 1 > 0) > {partly_clear} or not alpha.any()
    if not (unlike_a_mask and drawn.std(axis=0).max() > {one_colour}):  # Else alpha holds data.
        rgb = alpha * rgb + (1 - alpha) * {background}
        if np.ptp(rgb, axis=(0, 1)).max() < {erased} * np.ptp(alpha):  # The background hides it.
            rgb = (alpha * {ink} + (1 - alpha) * {background}).repeat(3, axis=2)
image = Image.fromarray(np.uint8(rgb.round())).convert("{mode}")"""
BANDS = """\
content = pathlib.Path(path).read_bytes()
if imagecodecs.tiff_check(content):
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page, axes, values = tiff.pages.first, tiff.series[0].axes, tiff.asarray()
        plain = len(axes) <= 3 and set(axes) <= set("YXSCQI") and len(tiff.series) == 1
        plain &= page.photometric in (1, 2) and page.bitspersample >= 8 and not page.iccprofile
        plain &= page.tags.valueof(274, 1) == 1 and 42113 not in page.tags  # Turned, or no-data.
    values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
else:
    image, values = Image.open(io.BytesIO(content)), imagecodecs.imread(io.BytesIO(content))
    plain = image.format in ("JPEG", "PNG") and image.mode not in ("1", "P", "CMYK")
    plain &= not {{"icc_profile", "transparency", "loop"}} & set(image.info)
    plain &= image.getexif().get(274, 1) == 1
values = np.atleast_3d(values)
if not plain or {unsuitable}:
    raise ValueError("These lines read only plain, upright files. Export a bundle for this one.")
values = values[..., {bands}] if values.shape[2] > 1 else values.repeat(3, axis=2)
"""
ONLY_8_BITS = """\
if values.dtype != np.uint8:
    raise ValueError("These lines read 8-bit files. Export a bundle for this one.")
"""
SCALED = """\
if values.dtype != np.uint8:
    values = (values.astype(float) - {black!r}) * 255 / ({white!r} - {black!r})
    values = np.uint8(np.nan_to_num(values, posinf=0).clip(0, 255).round())
    for end in (0, 255):  # A lone black or white value is a sensor's fault.
        y, x, band = np.nonzero(values == end)
        if len(y) <= max({share} * values.size, values.shape[2]) and min(values.shape[:2]) > 2:
            padded = np.pad(values, ((1, 1), (1, 1), (0, 0)), "reflect").astype(int)
            around = np.stack([padded[y + i // 3, x + i % 3, band] for i in range(9) if i != 4], 1)
            lone = np.abs(around - end).min(axis=1) > {levels}
            values[y[lone], x[lone], band[lone]] = np.median(around[lone], axis=1)
"""
FROM_BANDS = """\
values = np.pad(values, ((0, 0), (0, 0), (0, 3 - values.shape[2])))
image = Image.fromarray(values).convert("{mode}")"""


def reading(preprocess: Preprocess, mode: str) -> tuple[str, str]:
    """Code that reads the file `path` into `image`: an upright Pillow image, not yet resized.

    Args:
        preprocess: The model's.
        mode: "L" or "RGB".

    Returns:
        The imports, apart from NumPy's, and the statements.
    """
    if preprocess.value_range or preprocess.bands:
        imports = "import io, pathlib, imagecodecs, tifffile\nfrom PIL import Image, ImageOps"
        return imports, _of_bands(preprocess) + FROM_BANDS.format(mode=mode)
    if preprocess.decoding == 1:
        return "import io, pathlib\nfrom PIL import Image, ImageOps", PICTURE + ON_WHITE.format(
            mode=mode
        )
    statements = IN_SRGB.format(
        mode=mode,
        background=preprocess.background,
        ink=colour.ink_for(preprocess.background),
        partly_clear=colour.PARTLY_CLEAR,
        one_colour=colour.ONE_COLOUR,
        erased=255 * colour.ERASED,
    )
    return (
        "import contextlib, io, pathlib\nfrom PIL import Image, ImageCms, ImageOps",
        PICTURE + statements,
    )


def _of_bands(preprocess: Preprocess) -> str:
    indices = [band - 1 for band in preprocess.bands or ()]
    # Without chosen bands, a second or fourth one is transparency, and a stack needs a choice.
    text = BANDS.format(
        bands=(3 * indices if len(indices) == 1 else indices) or ":",
        unsuitable=f"1 < values.shape[2] <= {max(indices)}"
        if indices
        else "values.shape[2] not in (1, 3)",
    )
    if not preprocess.value_range:
        return text + ONLY_8_BITS
    black, white = preprocess.value_range
    return text + SCALED.format(
        black=black, white=white, share=deep.HOT_SHARE, levels=deep.HOT_LEVELS
    )
