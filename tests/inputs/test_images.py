import numpy as np
import pytest
from PIL import Image

from odeformer.inputs.images import find_images, read_image, upright_size

PIXELS = np.kron(np.array([[0, 60, 120], [180, 220, 255]], np.uint8), np.ones((16, 16), np.uint8))
PICTURE = Image.fromarray(PIXELS)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100)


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
