"""Build the Cython kernels, and install `models/` as a package. pyproject.toml has the rest."""

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

COMPILE_FLAGS = [
    "-O3",
    "-g0",
    # No fused multiply-add, so that x86 and ARM round alike and find identical pulses.
    "-ffp-contract=off",
    # These disable semantics that prevent vectorization. None changes a result.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-wrapv",
]
SHARED_MODULE = "cext._cython_runtime"
"""Cython's support code for memoryviews, which would otherwise be compiled into every kernel."""

setup(
    packages=[*find_packages(include=["cext*", "edge*", "host*"]), "pdwatch_models"],
    package_dir={"pdwatch_models": "models"},
    options={"build_ext": {"parallel": True}},
    ext_modules=cythonize(
        [
            Extension("*", ["cext/*.pyx"], extra_compile_args=COMPILE_FLAGS),
            Extension(SHARED_MODULE, [], extra_compile_args=["-O2", "-g0"]),
        ],
        shared_utility_qualified_name=SHARED_MODULE,
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "initializedcheck": False,
            "cdivision": True,
        },
    ),
)
