"""Corrupt a file as a crash, a full disk or an interrupted copy does."""

import os


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def truncate_to_empty(path):
    os.truncate(path, 0)


def write_zeros(path):
    """Zero the middle tenth, and preserve the size and the modification time."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size // 2)
        file.write(bytes(stat.st_size // 10))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


CORRUPTIONS = [truncate_file, truncate_to_empty, write_zeros]
