"""Have the C library keep freed memory for the next tensor, as PyTorch's own allocator does on a GPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, for the rest of the process.

    Each step allocates the same tensors again, and faulting their pages back in takes about a tenth of its time.
    A user's own allocator settings win.
    """
    chosen = "GLIBC_TUNABLES" in os.environ or {"MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not chosen:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
