import gzip
import pickle

import numpy as np
import pytest
import torch
import torchvision.datasets
from helpers import stripes, write_photos
from PIL import Image

import odeformer as of
from odeformer.tasks.images.data import augment


def rows(loader):
    return {image.numpy().tobytes() for images, _ in loader for image in images}


def test_the_digits_parts_are_fixed_and_do_not_overlap():
    data = of.Digits()
    train, val, test = map(
        rows, (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    )
    assert len(train) + len(val) + len(test) == len(train | val | test) == 1797
    torch.manual_seed(5)
    assert rows(of.Digits().val_dataloader()) == val


def test_class_folders_alone_get_a_validation_part_and_their_median_size(tmp_path):
    write_photos(tmp_path, 2)
    for n in range(8):
        stripes("down", n, (300, 150)).save(tmp_path / "down" / f"large {n}.JPG")
    data = of.ImageFolder(tmp_path)
    assert data.describe() == {"num_classes": 2, "image_size": [32, 64], "channels": 1}
    assert (len(data.part("train")) + len(data.part("val")), data.has_test) == (12, False)
    assert all(data.class_counts("val").values())
    assert of.ImageFolder(tmp_path, image_size=12).describe()["image_size"] == [12, 12]


def test_part_folders_in_any_letter_case_keep_the_training_classes_numbers(tmp_path):
    write_photos(tmp_path / "Train", 3)
    for part in ("valid", "TEST"):
        (tmp_path / part / "down").mkdir(parents=True)
        stripes("down", 9).save(tmp_path / part / "down" / "a.png")
    data = of.ImageFolder(tmp_path)
    assert len(data.part("train")) == 6
    assert next(iter(data.test_dataloader()))[1].tolist() == [1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no images in class folders"),
        (["a/1.png", "a/2.png"], "only one class, 'a'"),
        (["train/a/1.png", "train/b/1.png", "val/c/1.png"], "training data lacks: 'c'"),
        (["training_set/1.png", "test_set/1.png"], "pictures but no classes"),
        (["train/a/1.png", "val/a/1.png", "dev/a/1.png"], "two folders for the val part"),
    ],
)
def test_a_folder_that_cannot_train_is_named(tmp_path, files, message):
    for n, name in enumerate(files):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        stripes("down", n).save(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        of.ImageFolder(tmp_path).describe()


def test_each_image_gets_its_own_shift_and_no_flip_unless_asked():
    images = torch.zeros(300, 1, 9, 9)
    images[:, :, 4, 2] = 1
    places = {tuple(place) for place in augment(images, 1, False).nonzero()[:, 2:].tolist()}
    assert places == {(row, column) for row in (3, 4, 5) for column in (1, 2, 3)}
    assert set(augment(images, 0, True).nonzero()[:, 3].tolist()) == {2, 6}


def test_fashion_mnist_is_read_from_gzipped_idx_files(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
    labels = np.arange(40, dtype=np.uint8) % 10
    for prefix in ("train", "t10k"):
        for name, array in (("images-idx3", pixels), ("labels-idx1", labels)):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(
                gzip.compress(head + array.tobytes())
            )
    images, got = next(iter(of.FashionMNIST(tmp_path).test_dataloader()))
    assert np.array_equal((255 * images[:, 0]).round(), pixels)
    assert got.tolist() == labels.tolist()


def test_cifar_is_read_through_torchvision(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    pixels = np.random.default_rng(0).integers(256, size=(20, 3072), dtype=np.uint8)
    batch = {"data": pixels, "fine_labels": [0, 1] * 10}
    (tmp_path / "cifar-100-python").mkdir()
    for name, content in {
        "train": batch,
        "test": batch,
        "meta": {"fine_label_names": ["a", "b"]},
    }.items():
        (tmp_path / "cifar-100-python" / name).write_bytes(pickle.dumps(content))
    data = of.CIFAR100(tmp_path)
    assert data.describe() == {"num_classes": 2, "image_size": [32, 32], "channels": 3}
    assert np.array_equal((255 * next(iter(data.test_dataloader()))[0]).round().flatten(1), pixels)


@pytest.mark.parametrize(
    ("name", "file"),
    [("FashionMNIST", "t10k-images-idx3-ubyte.gz"), ("CIFAR10", "cifar-10-python")],
)
def test_a_failed_download_says_which_files_to_put_where(tmp_path, monkeypatch, name, file):
    def offline(self):
        raise OSError("no route")

    monkeypatch.setattr(getattr(torchvision.datasets, name), "download", offline)
    with pytest.raises(OSError, match=f"{file}.*{tmp_path}"):
        getattr(of, name)(tmp_path).describe()


@pytest.mark.parametrize(
    "names",
    [("training_set", "test_set"), ("TrainData", "TestData"), ("x_train/x_train", "x_test")],
)
def test_part_folders_under_other_names_are_no_classes(tmp_path, names):
    for name, count in zip(names, (4, 1), strict=True):
        write_photos(tmp_path / name, count)
    (tmp_path / "labels.csv").touch()
    data = of.ImageFolder(tmp_path)
    assert (data.class_names(), data.has_test) == (["across", "down"], True)
    assert data.report.left_out == 3  # labels.csv, and the training copies of the test pictures


def test_a_class_with_train_in_its_name_is_no_part(tmp_path):
    for name in ("train_station", "airport"):
        write_photos(tmp_path / name, 2)
    assert of.ImageFolder(tmp_path).class_names() == ["airport", "train_station"]


def test_a_model_keeps_the_white_of_its_training_pictures(tmp_path):
    for n in range(6):
        (folder := tmp_path / "photos" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), 800 * n, np.uint16)).save(folder / f"{n}.png")
    data = of.ImageFolder(tmp_path / "photos")
    task = of.ImageClassification(**data.describe(), dim=8, depth=1)
    task.model.spec = data.spec
    task.model.save_pretrained(tmp_path / "run")
    got = of.load(tmp_path / "run").preprocess([tmp_path / "photos/b/1.png"])
    assert float(got.mean()) == pytest.approx(800 / 4095, abs=0.003)
