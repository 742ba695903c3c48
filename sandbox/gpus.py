"""Print the GPUs' UUIDs in the order in which CUDA numbers them. This file runs as a script inside a sandbox."""

import contextlib
import ctypes
import sys
import uuid


def main() -> int:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        print("libcuda.so.1 was not found")
        return 1
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    error: int = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        if error := cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(raw, device):
            break
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    if error:
        meaning = ctypes.c_char_p()
        with contextlib.suppress(AttributeError):
            cuda.cuGetErrorString(error, ctypes.byref(meaning))
        print(f"CUDA gave error {error}" + (f" ({meaning.value.decode()})" if meaning.value else ""))
    return bool(error)


if __name__ == "__main__":
    sys.exit(main())
