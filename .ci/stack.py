"""Prints the stack that suits the Python which runs this, or stops and names one that has one."""

import platform
import sys

version = sys.version_info[:2]
stack = "current" if version >= (3, 11) else "classic"
mac = platform.machine() if platform.system() == "Darwin" else None
lowest, highest = {"arm64": (11, 14), "x86_64": (8, 10)}.get(mac, (8, 14))

if not (3, lowest) <= version <= (3, highest):
    sys.exit(
        "The tested libraries are not built for Python {}.{} on this system. Install one from "
        "3.{} to 3.{}, and name it: make setup PYTHON=python3.{}".format(
            version[0], version[1], lowest, highest, highest
        )
    )
print(stack)
