"""The pictures that TensorBoard shows."""

import numpy as np

from nc_extension.store.board_pictures import Painter


def plane(seed, scale):
    rng = np.random.default_rng(seed)
    return {
        "plane_points": scale * rng.normal(size=(40, 2)),
        "plane_classes": np.arange(40) % 2,
        "plane_observed": np.arange(40) < 6,
        "boundary_population": np.array([1.0, 1.0, 0.0]),
        "boundary_observed": np.array([1.0, -1.0, 0.0]),
    }


def test_a_boundary_keeps_nothing_of_the_one_before():
    painter = Painter()
    earlier = painter.images(plane(0, scale=100))["boundary"]
    later = painter.images(plane(1, scale=1))["boundary"]
    assert np.array_equal(later, Painter().images(plane(1, scale=1))["boundary"])
    assert not np.array_equal(later, earlier)


def test_inner_products_are_red_above_0_and_blue_below():
    image = Painter().images({"gram": np.array([[4.0, -4.0], [0.0, 4.0]])})["gram"]
    (positive, negative), (zero, _) = image[::160, ::160].astype(int)
    assert image.shape == (320, 320, 3)
    assert positive.argmax() == 0 and negative.argmax() == 2 and zero.min() > 240


def test_a_confusion_is_darker_for_a_larger_share_and_white_where_it_is_undefined():
    shares = np.array([[1.0, 0.5], [0.0, np.nan]])
    image = Painter().images({"confusion_head": shares})["confusion_head"]
    brightness = image[::160, ::160].mean(axis=2).ravel()
    assert (np.diff(brightness) > 0).all() and brightness[-1] == 255
