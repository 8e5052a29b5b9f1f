"""The file formats. Bytes in and values out, with no I/O."""
