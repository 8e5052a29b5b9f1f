"""The storage layer: bytes in, bytes out. Subclassing `Env` is provisional and may change."""

from cloudbundle.env.base import ABSENT, Env, FileInfo, Settings, UnfinishedUpload, Upload
from cloudbundle.env.resolve import resolve

__all__ = ["ABSENT", "Env", "FileInfo", "Settings", "UnfinishedUpload", "Upload", "resolve"]
