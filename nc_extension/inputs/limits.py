"""How much data may be read at once."""

from nc_extension.errors import InputError

MAX_BYTES = 32 * 2**30
"""The largest size of a decoded dataset or an unpacked array. Tiny ImageNet takes 1.3 GiB."""


def check_size(n_bytes: int, what: str, remedy: str) -> None:
    if n_bytes > MAX_BYTES:
        raise InputError(
            f"{what} would take {n_bytes / 2**30:.0f} GiB, over the limit of "
            f"{MAX_BYTES // 2**30} GiB; {remedy}"
        )
