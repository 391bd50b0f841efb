"""Build the stand-in for a GPIO chip. gpio_chip.c describes its files."""

import subprocess
from pathlib import Path


def build_gpio_library(directory):
    """Compile the library into `directory`, and return its path for `LD_PRELOAD`."""
    library, source = directory / "libgpio_chip.so", Path(__file__).with_suffix(".c")
    command = ["cc", "-Wall", "-Werror", "-shared", "-fPIC", source, "-ldl", "-o", library]
    subprocess.run(command, check=True)
    return library
