"""The curves that Theorems 1 to 3 predict. They hold up to constants, so compare only shapes.

`steps` is t − t₀, the steps since the terminal phase began, and `beta` is the squared norm of
the centred means in training. Arguments may be numbers or arrays.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Curve = NDArray[np.float64]


def decay_factor(lr: float, weight_decay: float) -> float:
    """Return v = 1 − ηλ, the factor by which an SGD step shrinks a component with no gradient.

    >>> decay_factor(0.1, 0.5)
    0.95
    """
    return 1 - lr * weight_decay


def ood_mean(initial: ArrayLike, steps: ArrayLike, v: float) -> Curve:
    """Return Theorem 1's out-of-distribution mean: vᵗ times its initial component in S⊥.

    >>> ood_mean(8, steps=[0, 1, 2], v=0.5).tolist()
    [8.0, 4.0, 2.0]
    """
    return np.asarray(initial, dtype=float) * v ** np.asarray(steps, dtype=float)


def ood_variance(beta: ArrayLike, steps: ArrayLike, v: float) -> Curve:
    """Return Theorem 1's variance of an out-of-distribution class, β + v²ᵗ.

    >>> float(ood_variance(beta=3, steps=1, v=0.5))
    3.25
    """
    return np.asarray(beta, dtype=float) + ood_mean(1, steps, v) ** 2


def snr_without_replay(beta: ArrayLike, steps: ArrayLike, v: float) -> Curve:
    """Return Theorem 2's signal-to-noise ratio of a past task that is not replayed.

    It falls as weight decay erases the components outside the active subspace:

        (β / v²ᵗ + 1)⁻¹.

    >>> float(snr_without_replay(beta=3, steps=0, v=0.99))
    0.25
    """
    return ood_mean(1, steps, v) ** 2 / ood_variance(beta, steps, v)


def snr_with_replay(
    beta: ArrayLike, steps: ArrayLike, v: float, pi: ArrayLike, delta: ArrayLike = 0.0
) -> Curve:
    """Return Theorem 3's signal-to-noise ratio of a past task that is replayed.

    With r = π / (1 − π), it is

        (r²β + v²ᵗ) / (r²δ + β + v²ᵗ).

    `pi` is the two classes' mean mixture weight, and `delta` the variance of collapsed data.

    >>> float(snr_with_replay(beta=2, steps=1e6, v=0.99, pi=0.75))  # tends to r²
    9.0
    """
    pi = np.asarray(pi, dtype=float)
    # Both sides are multiplied by (1 − π)², so that π = 1 gives β / δ.
    signal = pi**2 * np.asarray(beta) + (1 - pi) ** 2 * ood_mean(1, steps, v) ** 2
    noise = pi**2 * np.asarray(delta) + (1 - pi) ** 2 * ood_variance(beta, steps, v)
    with np.errstate(divide="ignore"):
        return signal / noise
