"""The pictures that TensorBoard shows."""

import numpy as np
import pytest
from PIL import ImageColor

from nc_extension.store.colours import BLUE, GREEN, ORANGE
from nc_extension.store.pictures import images_of


def pixels(name, arrays):
    return np.asarray(images_of(arrays)[name]).astype(int)


def plane(population, observed=(np.nan,) * 3):
    """The points span x from 10 to 28 and y from 0 to 180, which are pixels 16 to 304."""
    arrays = {
        "plane_points": np.array([[10.0, 0], [28, 180], [19, 90]]),
        "plane_classes": np.array([0, 1, 0]),
        "plane_observed": np.array([True, True, False]),
        "boundary_population": np.array(population, dtype=float),
        "boundary_observed": np.array(observed, dtype=float),
    }
    return pixels("boundary", arrays)


def where(image, colour):
    """The rows and the columns that have this colour."""
    return np.nonzero((image == ImageColor.getrgb(colour)).all(axis=2))


def test_points_stand_where_they_are_with_y_upwards():
    image = plane([np.nan] * 3)
    assert np.mean(where(image, BLUE), axis=1) == pytest.approx([304, 16], abs=2)
    assert np.mean(where(image, ORANGE), axis=1) == pytest.approx([16, 304], abs=2)
    assert not len(where(image, GREEN)[0])


def test_a_boundary_is_its_line_in_the_points_own_units():
    rows, columns = where(plane([10, 1, -200]), GREEN)
    x, y = 10 + (columns - 16) / 16, (304 - rows) / 1.6
    assert len(rows) > 100 and np.abs(10 * x + y - 200).max() < 2


def test_the_observed_boundary_is_dashed_and_a_far_one_is_left_out():
    image = plane([1, 0, -1e30], observed=[1, 0, -14.5])
    assert not len(where(image, GREEN)[0])
    assert (image[:, 88].max(axis=1) < 60).mean() == pytest.approx(0.5, abs=0.08)


def test_inner_products_are_red_above_0_and_blue_below():
    image = pixels("gram", {"gram": np.array([[4.0, -4.0], [0.0, 4.0]])})
    (positive, negative), (zero, _) = image[::160, ::160]
    assert image.shape == (320, 320, 3)
    assert positive.argmax() == 0 and negative.argmax() == 2 and zero.min() > 240


def test_a_confusion_is_darker_for_a_larger_share_and_white_where_it_is_undefined():
    image = pixels("confusion_head", {"confusion_head": np.array([[1.0, 0.5], [0.0, np.nan]])})
    brightness = image[::160, ::160].mean(axis=2).ravel()
    assert (np.diff(brightness) > 0).all() and brightness[-1] == 255
