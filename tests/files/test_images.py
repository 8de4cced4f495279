import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from odeformer.files.images import find_images, read_image, upright_size, white_levels

PIXELS = np.kron(np.array([[0, 60, 120], [180, 220, 255]], np.uint8), np.ones((16, 16), np.uint8))
PICTURE = Image.fromarray(PIXELS)


def turned(path, picture=PICTURE):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100)


def see_through(path):
    rgba = np.stack([PIXELS * (PIXELS < 255)] * 3 + [255 * (PIXELS < 255)], -1)
    Image.fromarray(rgba.astype(np.uint8)).save(path)


SAVED = {
    "grey.png": PICTURE.save,
    "colour.JPG": lambda path: PICTURE.convert("RGB").save(path, quality=100),
    "palette.gif": PICTURE.convert("P").save,
    "ink.jpg": lambda path: PICTURE.convert("CMYK").save(path, quality=100),
    "deep.png": Image.fromarray(PIXELS.astype(np.uint16) * 257).save,
    "deep.tif": Image.fromarray(PIXELS.astype(np.uint16) * 257).save,
    "see through é.png": see_through,
    "turned.jpg": turned,
    "turned.png": turned,
    "turned and deep.png": lambda path: turned(path, Image.fromarray(PIXELS * np.uint16(257))),
    "float.tif": Image.fromarray(PIXELS / np.float32(255)).save,
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_reads_the_same_however_it_was_saved(tmp_path, name, channels):
    SAVED[name](tmp_path / name)
    assert upright_size(tmp_path / name) == (32, 48)
    got = read_image(tmp_path / name, (32, 48), channels)
    assert got.shape == (channels, 32, 48)
    assert np.abs(got.astype(int) - PIXELS).max() <= 2


def test_clutter_is_passed_over_and_other_files_are_reported(tmp_path):
    (tmp_path / ".thumbnails").mkdir()
    for name in (".DS_Store", "._a.png", "Thumbs.db", ".thumbnails/a.png", "a.PNG", "notes.txt"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match="1 file.*notes.txt"):
        assert find_images(tmp_path) == [tmp_path / "a.PNG"]


def test_a_cut_off_picture_is_named(tmp_path):
    path = tmp_path / "half.png"
    PICTURE.save(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ValueError, match="half.png cannot be read"):
        read_image(path, (8, 8), 3)


def test_a_picture_past_the_limit_is_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "vast.png")
    with pytest.raises(ValueError, match="vast.png is over the limit of 80,000,000 pixels"):
        read_image(tmp_path / "vast.png", (8, 8), 3)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(tmp_path, suffix, orientation):
    # The standard says where the stored picture's first row and first column lie.
    flipped = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]]
    stored = [*flipped, *[pixels.T for pixels in flipped]][orientation - 1]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(path := tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert upright_size(path) == (32, 48)
    assert (read_image(path, (32, 48), 1) == PIXELS).all()


def test_avif_is_found_and_read_upright(tmp_path):
    turned(path := tmp_path / "a.avif")
    assert find_images(tmp_path) == [path]
    assert upright_size(path) == (32, 48)
    assert abs(read_image(path, (32, 48), 1).astype(int) - PIXELS).max() <= 2


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_damaged_exif_costs_no_picture(tmp_path, suffix):
    exif = Image.Exif()
    exif.update({0x0112: 3, 0x010F: "maker", 0x011A: 72.0, 0x8769: {0x9003: "2020:01:01"}})
    whole, rng = exif.tobytes(), np.random.default_rng(0)
    for _ in range(40):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(6, len(whole), 3)] = rng.integers(0, 13, 3)
        PICTURE.save(path := tmp_path / f"a.{suffix}", exif=damaged.tobytes())
        assert abs(read_image(path, upright_size(path), 1).mean() - PIXELS.mean()) < 2


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.tif", "f4", 1), ("a.tif", "f4", 255), ("a.png", "u2", 4095), ("a.tif", "i4", 65535)],
)
def test_brightness_hangs_on_the_whole_set_and_not_on_one_picture(tmp_path, name, dtype, white):
    bright = PIXELS * (white / 255) * (1.01 if white == 1 else 1)
    hot = bright.copy()
    hot[0, 0] = 9 * white
    pictures = {"bright": bright, "dark": bright / 32, "hot": hot}
    for kind, values in pictures.items():
        Image.fromarray(values.astype(dtype)).save(tmp_path / (kind + name))
    levels = white_levels(tmp_path.iterdir())
    assert list(levels.values()) == [white]
    for kind, wanted in {"bright": PIXELS, "dark": PIXELS / 32, "hot": PIXELS}.items():
        got = read_image(tmp_path / (kind + name), (32, 48), 1, white=levels)
        assert np.abs(got.astype(float) - wanted)[0, 1:].max() <= 3


COLOURS = np.stack([PIXELS, PIXELS[::-1], 255 - PIXELS], -1)
DEEP = {
    "rgb.png": lambda path, rgb: path.write_bytes(imagecodecs.png_encode(rgb)),
    "rgb.tif": lambda path, rgb: tifffile.imwrite(path, rgb, compression="lzw", byteorder=">"),
    "planes.tif": lambda path, rgb: tifffile.imwrite(
        path, rgb.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    "float.tif": lambda path, rgb: tifffile.imwrite(path, rgb / rgb.max(), photometric="rgb"),
    "turned.tif": lambda path, rgb: tifffile.imwrite(
        path, np.rot90(rgb), extratags=[(274, "H", 1, 6)]
    ),
}


@pytest.mark.parametrize("name", DEEP)
@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_colour_reads_as_its_twin_of_8_bits(tmp_path, name, white):
    DEEP[name](path := tmp_path / name, (COLOURS * (white / 255)).round().astype(np.uint16))
    assert upright_size(path) == (32, 48)
    got = read_image(path, (32, 48), 3, white=white_levels([path]))
    assert (got.transpose(1, 2, 0) == COLOURS).all()


def test_deep_grey_may_be_see_through_or_have_zero_as_white(tmp_path):
    values = (PIXELS * (4095 / 255)).round().astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", 4095 - values, photometric="miniswhite")
    opacity = np.uint16(65535) * (PIXELS < 255)
    both = np.stack([values * (PIXELS < 255), opacity], -1)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(both))
    for path in tmp_path.iterdir():
        assert (read_image(path, (32, 48), 1, white=white_levels([path])) == PIXELS).all()
    as_trained = read_image(tmp_path / "a.tif", (32, 48), 1, white={"integer": 4095, "raw": 1})
    assert (as_trained == 255 - PIXELS).all()


def test_deep_grey_may_name_one_value_as_see_through(tmp_path):
    values = np.where(PIXELS < 255, PIXELS * np.uint16(257), np.uint16(7))
    Image.fromarray(values).save(path := tmp_path / "a.png", transparency=7)
    assert (read_image(path, (32, 48), 1) == PIXELS).all()


def test_signed_bytes_are_not_read_as_unsigned(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", (PIXELS - 128).astype(np.int8))
    with pytest.raises(ValueError, match="well below 0"):
        white_levels([path])


def test_values_that_would_be_cut_off_are_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PIXELS.astype(np.int16) * 16 - 1000)
    with pytest.raises(ValueError, match="a.tif has values well below 0.*--data.white"):
        white_levels([path])
    with pytest.raises(ValueError, match="Most of .*a.tif is far outside"):
        read_image(path, (8, 8), 1, white={"integer": 255})


@pytest.mark.parametrize("values", [PIXELS * np.uint16(16), PIXELS.astype(np.float32)])
def test_a_picture_whose_white_is_in_doubt_is_refused(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="which value is white.*--data.white"):
        read_image(tmp_path / "a.tif", (8, 8), 1)


def test_a_file_that_states_its_white_is_believed(tmp_path):
    dark = (PIXELS // 8 * (4095 / 255)).round().astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", dark, bitspersample=12)
    (tmp_path / "a.pgm").write_bytes(b"P5 48 32 4095\n" + dark.astype(">u2").tobytes())
    for path in tmp_path.iterdir():
        assert (read_image(path, (32, 48), 1) == PIXELS // 8).all()
