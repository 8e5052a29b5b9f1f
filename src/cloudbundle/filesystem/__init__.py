"""`bundle://`: a checkpoint as a read-only fsspec tree of `.npy` files."""

from cloudbundle.filesystem.tree import BundleFileSystem

__all__ = ["BundleFileSystem"]
