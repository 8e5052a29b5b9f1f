"""CRC-32C: computing it, joining the CRCs of neighbouring ranges, and TensorFlow's masking."""

from __future__ import annotations

from functools import lru_cache

from crc32c import crc32c

__all__ = ["combine", "crc32c", "mask", "unmask"]

_MASK_DELTA = 0xA282EAD8
_POLYNOMIAL = 0x82F63B78  # bit-reversed, so the top bit is the constant term
_ONE = 1 << 31


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def combine(first: int, second: int, second_size: int) -> int:
    """The CRC of two ranges joined, from the CRC of each."""
    return _multiply(_shift(second_size), first) ^ second if first else second


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = a << 1 & 0xFFFFFFFF
        b = b >> 1 ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@lru_cache(maxsize=4096)
def _shift(size: int) -> int:
    """x to the power of 8 * size, modulo the polynomial."""
    if size < 2:
        return _ONE >> 8 * size
    top = 1 << (size - 1).bit_length() - 1
    return _multiply(_shift(top), _shift(size - top))
