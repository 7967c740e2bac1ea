"""Makes this process cheaper to fork. The tests do that thousands of times, with a gigabyte of libraries loaded."""

import ctypes
import sys
from pathlib import Path

_MADV_COLLAPSE = 25


def move_into_huge_pages():
    """A fork then copies one page table entry for each 2 MiB that is still whole. Linux before 6.1 declines."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, access, _offset, _device, _inode, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
