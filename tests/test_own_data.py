import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import flags, noise, save_image, summary
from numpy.lib import format as npy
from PIL import Image

from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.data.catalog import load_dataset
from nc_extension.data.stream import split_into_tasks

CLASSES = ("=1+1", "café au lait", "<b>")


def load(path):
    return load_dataset(resolve(data_path=str(path)))[0]


def grey(label, index):
    return noise(8, 12, seed=10 * label + index)


def write_clean(folder, splits=("train", "test")):
    for split in splits:
        for label, name in enumerate(CLASSES):
            for index in range(len(MESSY)):
                save_image(
                    folder / split / name / f"image {index}.png",
                    np.dstack([grey(label, index)] * 3),
                )
    return folder


def on_its_side(pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(pixels)), {"exif": exif}


MESSY = {
    "PNG": lambda p: (Image.fromarray(p), {}),
    "gif": lambda p: (Image.fromarray(p).convert("P"), {}),
    "png": lambda p: (Image.fromarray(p).convert("RGBA"), {}),
    "Png": lambda p: (Image.fromarray(p.astype(np.uint16) * 257), {}),
    "tiff": lambda p: (Image.fromarray(p).convert("RGB").convert("CMYK"), {}),
    "bmp": lambda p: (Image.fromarray(p).convert("RGB"), {}),
    "webp": lambda p: (Image.fromarray(p).convert("RGB"), {"lossless": True}),
    "pNg": on_its_side,
}


@pytest.mark.parametrize("test_name", ["Val", "valid", "TEST"])
def test_a_messy_copy_equals_the_clean_one(tmp_path, test_name):
    messy = tmp_path / "my data" / "unzipped"
    for split, form in (("Train", "NFD"), (test_name, "NFC")):
        for label, name in enumerate(CLASSES):
            folder = messy / split / unicodedata.normalize(form, name)
            for index, (suffix, convert) in enumerate(MESSY.items()):
                image, options = convert(grey(label, index))
                save_image(folder / f"image {index}.{suffix}", image, **options)
            for clutter in ("._image 0.png", "Thumbs.db", "notes.txt"):
                (folder / clutter).write_text("not an image")
            save_image(folder / ".ipynb_checkpoints" / "copy.png", noise(3, 3))
        save_image(messy / split / "__MACOSX" / "x.png", noise(3, 3))
        save_image(messy / split / "preview.png", noise(3, 3))
        (messy / split / "empty").mkdir()
    np.testing.assert_equal(vars(load(messy.parent)), vars(load(write_clean(tmp_path / "clean"))))


def test_other_sizes_take_the_common_one_and_transparency_is_white(tmp_path):
    folder = write_clean(tmp_path / "set")
    save_image(folder / "train" / "<b>" / "a.jpg", np.full((90, 40, 3), 77, np.uint8))
    save_image(folder / "train" / "<b>" / "b.png", np.zeros((8, 12, 4), np.uint8))
    images = load(folder).train_images
    assert images.shape[1:] == (8, 12, 3)
    assert (images[0] == 77).all()
    assert (images[1] == 255).all()


def test_no_split_gets_a_stated_one_and_trains(cli, tmp_path):
    write_clean(tmp_path / "set", splits=[""])
    result = cli("train", *flags(preset=None, data_path="set", n_tasks=1, n_iters=3, run_dir="run"))
    assert "testing on 20% of each class" in result.err
    assert summary(tmp_path / "run")["status"] == "complete"
    images = load("set")
    assert np.bincount(images.test_labels).tolist() == [2, 2, 2]
    assert len({image.tobytes() for image in [*images.train_images, *images.test_images]}) == 24


def test_labels_come_from_the_training_split(tmp_path):
    folder = write_clean(tmp_path / "set")
    (folder / "test" / "<b>").rename(tmp_path / "aside")
    assert set(load(folder).test_labels) == {1, 2}
    (tmp_path / "aside").rename(folder / "test" / "dog")
    with pytest.raises(InputError, match="class 'dog' is in"):
        load(folder)


@pytest.mark.parametrize("keep", [0, 60])
def test_a_broken_image_is_refused_by_name(tmp_path, keep):
    path = write_clean(tmp_path / "set") / "test" / "<b>" / "image 3.png"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"image 3\.png is not a readable image"):
        load("set")


def test_limits_refuse_from_the_header_alone(tmp_path):
    (write_clean(tmp_path / "set") / "train" / "<b>" / "huge.pgm").write_bytes(
        b"P5 13000 13000 255 "
    )
    with pytest.raises(InputError, match=r"huge\.pgm has over 150 megapixels"):
        load("set")
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("x_train.npy", "w") as file:
        npy.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (2**20, 2**20)}
        )
    with pytest.raises(InputError, match=r"x_train .* over the limit of 32 GiB"):
        load("huge.npz")


PIXELS, LABELS = noise(6, 5, 7, 3), np.array([0, 1, 2, 2, 1, 0])


def load_arrays(x=PIXELS, y=LABELS, **changes):
    np.savez("set.npz", **{"x_train": x, "y_train": y, "x_test": x[:4], "y_test": y[:4]} | changes)
    return load("set.npz")


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (PIXELS.transpose(0, 3, 1, 2), PIXELS),
        (PIXELS[..., 0], PIXELS[..., :1]),
        (PIXELS[:, None, :, :, 0], PIXELS[..., :1]),
        (PIXELS / np.float32(255), PIXELS),
        (PIXELS.astype(float), PIXELS),
        (PIXELS.astype(int), PIXELS),
        (PIXELS / 127.5 - 1, PIXELS),
    ],
)
def test_image_arrays_in_any_form(x, expected):
    images = load_arrays(x)
    assert np.array_equal(images.train_images, expected)
    assert np.array_equal(images.test_images, expected[:4])


@pytest.mark.parametrize(
    "y", [LABELS + 1, LABELS * 7, LABELS[:, None], LABELS / 1, np.array(["a", "b", "c"])[LABELS]]
)
def test_labels_in_any_form(y):
    images = load_arrays(y=y)
    assert (images.train_labels.tolist(), images.test_labels.tolist()) == (
        LABELS.tolist(),
        [0, 1, 2, 2],
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"x_test": PIXELS[:4] * np.nan},
        {"x_test": PIXELS[:4, :3]},
        {"x_test": PIXELS[:4] / 255},
        {"y_train": LABELS[:5]},
        {"y_train": LABELS.astype(object)},
        {"y_test": np.array([0, 1, 2, 3])},
        {"x_train": noise(6, 5, 5, 7)},
    ],
)
def test_bad_arrays_are_refused_by_key(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        load_arrays(**changes)


@pytest.mark.parametrize(
    "keys",
    [
        "X_train Y_train X_test Y_test",
        "train_x train_y test_x test_y",
        "trainX trainY testX testY",
        "train_images train_labels test_images test_labels",
        "x_train y_train x_val y_val",
    ],
)
def test_keys_as_people_name_them(keys):
    np.savez(
        "named.npz",
        **dict(zip(keys.split(), (PIXELS, LABELS, PIXELS[:4], LABELS[:4]), strict=True)),
    )
    np.testing.assert_equal(vars(load("named.npz")), vars(load_arrays()))


def test_missing_or_ambiguous_keys_are_refused_with_those_found():
    np.savez("bare.npz", PIXELS, LABELS)
    with pytest.raises(InputError, match=r"x_train is missing.*'arr_0', 'arr_1'"):
        load("bare.npz")
    np.savez("two.npz", train_images=PIXELS, train_data=PIXELS)
    with pytest.raises(InputError, match="could be any of 'train_images', 'train_data'"):
        load("two.npz")


@pytest.mark.parametrize("name", ["saved.npz", "features.npz"])
def test_a_torch_file_that_is_named_npz_is_told_its_suffix(name):
    """torch.save puts the file's name into its keys, so these two reach different readers."""
    rows, labels = torch.eye(6), torch.tensor(LABELS)
    arrays = {"train_features": rows, "train_labels": labels}
    torch.save(arrays | {"test_features": rows, "test_labels": labels}, name)
    with pytest.raises(InputError, match=r"torch\.save.* \.pt|\.pt if torch\.save"):
        load(name)
    assert len(load(Path(name).rename("renamed.pt")).train_labels) == 6


def test_too_many_classes_are_refused():
    images = load_arrays(x=noise(25_001, 2), y=np.arange(25_001))
    with pytest.raises(InputError, match="25,001 classes are over the limit"):
        split_into_tasks(images, resolve())


def write_small(train, test=None):
    for split, folder in enumerate(filter(None, (train, test))):
        for label, name in enumerate(("bus", "train", "tram")):
            for index in range(2):
                save_image(Path(folder, name, f"{index}.png"), grey(label, 2 * split + index))


@pytest.mark.parametrize("seed", range(12))
def test_wrapper_folders_at_any_level_change_nothing(seed):
    rng = np.random.default_rng(seed)

    def wrapped(folder):
        for name in rng.choice(["archive (1)", "images", "v2.0"], rng.integers(3)):
            (folder / "docs").mkdir(parents=True)
            (folder / "README.txt").write_text("not an image")
            folder = folder / name
        return folder

    outer = wrapped(Path("set"))
    if seed % 2:
        write_small(wrapped(outer / "train"), wrapped(outer / "test"))
        write_small("clean/train", "clean/test")
    else:
        write_small(outer)
        write_small("clean")
    np.testing.assert_equal(vars(load("set")), vars(load("clean")))
    assert load("set").class_names == ["bus", "train", "tram"]


def test_other_layouts_are_refused_with_what_was_found():
    write_small("kaggle/seg_train", "kaggle/seg_test")
    with pytest.raises(InputError, match="'seg_test/', 'seg_train/', which could be splits"):
        load("kaggle")
    for name in ("train/cat.0.png", "test1/1.png"):
        save_image(Path("flat", name), noise(4, 4))
    with pytest.raises(InputError, match=r"0 class folder.*holds 'cat\.0\.png'"):
        load("flat")


@pytest.mark.parametrize(
    ("link", "target", "cause"),
    [("test", "gone", "links to nothing"), ("train/bus/all", ".", "links back")],
)
def test_broken_links_are_refused(link, target, cause):
    write_small("set/train")
    Path("set", link).symlink_to(target)
    with pytest.raises(InputError, match=cause):
        load("set")


def test_images_in_a_format_that_is_not_read_are_mentioned(capsys):
    write_small("set/train", "set/test")
    Path("set/train/bus/IMG_1.HEIC").touch()
    load("set")
    assert "Skipping 'IMG_1.HEIC'" in capsys.readouterr().err
