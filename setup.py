"""Builds csrc/ with CMake: one extension module per instruction set."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
INSTRUCTION_SETS = ["portable", "avx2", "avx512"] if IS_X86 else ["portable"]


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        # A fresh folder each time: CMake's cache would point into pip's deleted build environment.
        with tempfile.TemporaryDirectory() as folder:
            if not self.configure(folder):
                warnings.warn(
                    "No usable C++ toolchain (GCC or Clang, and Python's headers): "
                    "mage_fast will run on its slower reference kernels.",
                    stacklevel=1,
                )
                self.extensions.clear()
                return
            jobs = str(os.cpu_count() or 1)
            subprocess.run(["cmake", "--build", folder, "--parallel", jobs], check=True)
            for extension in self.extensions:
                target = Path(self.get_ext_fullpath(extension.name))
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path(folder, target.name), target)

    @staticmethod
    def configure(folder: str) -> bool:
        if shutil.which("cmake") is None:
            return False
        command = [
            *("cmake", "-S", str(ROOT), "-B", folder),
            *(["-GNinja"] if shutil.which("ninja") else []),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DMAGE_INSTRUCTION_SETS={';'.join(INSTRUCTION_SETS)}",
        ]
        return subprocess.run(command, check=False).returncode == 0


setup(
    packages=[*find_packages(include=["mage_fast", "mage_fast.*"]), *find_packages("kernels")],
    package_dir={"mage_fast": "mage_fast", "mage_kernels": "kernels/mage_kernels"},
    package_data={"mage_fast": ["py.typed"], "mage_kernels": ["py.typed"]},
    ext_modules=[Extension(f"mage_kernels._cpu_{name}", sources=[]) for name in INSTRUCTION_SETS],
    cmdclass={"build_ext": CMakeBuild},
)
