"""The classifiers by the names that --classifier and --readouts take."""

from collections.abc import Callable
from functools import partial

from nc_extension.classifiers.base import Classifier
from nc_extension.classifiers.corrected import CorrectedClassifier
from nc_extension.classifiers.gaussian import GaussianClassifier
from nc_extension.classifiers.nearest_mean import NearestMeanClassifier
from nc_extension.classifiers.ridge import RandomProjectionClassifier, RidgeClassifier

CLASSIFIERS: dict[str, Callable[[], Classifier]] = {
    "ncm": NearestMeanClassifier,
    "ridge": RidgeClassifier,
    "ranpac": RandomProjectionClassifier,
    "gaussian": GaussianClassifier,
    "corrected": partial(CorrectedClassifier, recipe=1),
}
