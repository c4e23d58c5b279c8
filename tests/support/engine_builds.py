"""Builds of the engine beside the installed ones: sanitized, or for a processor that we lack."""

import ctypes
import struct
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from allennlp_t5heads.engine import library

SOURCES = sorted(Path(library.__file__).parent.glob("*.c"))
PROCESSORS = Path(__file__).with_name("processors")
FLAGS = "-std=c11 -Wall -Wextra -Werror -pthread -ffp-contract=off -fno-strict-aliasing".split()
INSTRUCTIONS = {
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma",
    "avx2": "-mavx2 -mfma",
    "neon": "-march=armv8.2-a+dotprod",
    "portable": "",
}
_CALLS = "t5_remember t5_encode t5_hand_over t5_decode t5_offer".split()


def build(kernels, path, flags, compiler="gcc"):
    command = [compiler, *FLAGS, f"-DKERNELS_{kernels}", *flags.split(), *SOURCES, "-lm"]
    subprocess.run([*command, "-o", path], check=True)
    return path


def emulated(kernels, folder):
    """AVX-512 with its few intrinsics in plain C, or NEON from a cross compiler under qemu."""
    if kernels == "avx512":
        flags = f"-O1 -shared -fPIC -Wno-psabi -I{PROCESSORS}"
        return library.Library.load(kernels, build(kernels, folder / "avx512.so", flags))
    flags = f"-O2 -static {INSTRUCTIONS[kernels]} {PROCESSORS / 'bridge.c'}"
    program = build(kernels, folder / kernels, flags, "aarch64-linux-gnu-gcc")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(["qemu-aarch64", program], **pipes)
    calls = {name: partial(_call, process, number) for number, name in enumerate(_CALLS)}
    sizes = struct.unpack("7q", process.stdout.read(56))
    return library.Library(kernels, SimpleNamespace(**calls), sizes)


def _call(process, number, *references):
    addresses = [ctypes.addressof(reference._obj) for reference in references]
    reply = struct.pack("5q", number, *addresses, *[0] * (4 - len(addresses)))
    while True:
        process.stdin.write(reply)
        process.stdin.flush()
        address, size = struct.unpack("2q", process.stdout.read(16))
        if not address:
            return
        reply = b"" if size else ctypes.string_at(address, 4096)
        ctypes.memmove(address, process.stdout.read(size), size)
