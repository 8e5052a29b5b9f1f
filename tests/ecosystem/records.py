"""Choosing the checkpoints that this environment can read."""

import ml_dtypes


def readable_here(record):
    """The oldest ml_dtypes lacks the narrowest types."""
    used = {tensor["dtype"] for tensor in record.tensors.values()}
    return all(hasattr(ml_dtypes, name) for name in used & {"int2", "uint2", "float4_e2m1fn"})
