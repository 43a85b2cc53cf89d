"""Write the digits in two forms that --data_path takes: my_images/ and embeddings.npz."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

digits = load_digits()
is_test = np.arange(len(digits.target)) % 4 == 0

for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    folder = Path("my_images", "test" if is_test[number] else "train", f"digit_{label}")
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 15).astype("uint8")).save(folder / f"{number}.png")

features, labels = digits.data, digits.target  # in place of your (n, d) embeddings and labels
np.savez(
    "embeddings.npz",
    train_features=features[~is_test],
    train_labels=labels[~is_test],
    test_features=features[is_test],
    test_labels=labels[is_test],
)
