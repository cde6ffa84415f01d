"""Builds csrc/ with CMake: one extension module per instruction set, and one for CUDA if nvcc is found."""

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
NVCC = (
    os.environ.get("CUDACXX")
    or shutil.which("nvcc")
    or shutil.which("nvcc", path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
)
CPU_MODULES = [Extension(f"mage_kernels._cpu_{name}", sources=[]) for name in INSTRUCTION_SETS]
CUDA_MODULES = [Extension("mage_kernels._cuda", sources=[])] if NVCC else []


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        # Fresh folders each time: CMake's cache would point into pip's deleted build environment.
        with tempfile.TemporaryDirectory() as cpu, tempfile.TemporaryDirectory() as cuda:
            if configure(cpu, f"-DMAGE_INSTRUCTION_SETS={';'.join(INSTRUCTION_SETS)}"):
                if not compile_in(cpu):
                    raise RuntimeError("the C++ kernels did not compile: see the messages above")
                self.collect(CPU_MODULES, cpu)
            else:
                self.leave_out(
                    CPU_MODULES,
                    "No usable C++ toolchain (GCC or Clang, and Python's headers): "
                    "mage_fast will run on its slower reference kernels.",
                )
            if not NVCC:
                return
            # Apart, since an nvcc often refuses the machine's C++ compiler, and that must not stop the rest.
            options = "-DMAGE_INSTRUCTION_SETS=", "-DMAGE_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={NVCC}"
            if configure(cuda, *options) and compile_in(cuda):
                self.collect(CUDA_MODULES, cuda)
            else:
                self.leave_out(
                    CUDA_MODULES,
                    f"{NVCC} did not build the CUDA kernels: a GPU will sample with Triton.",
                )

    def collect(self, extensions: list[Extension], folder: str) -> None:
        for extension in extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(folder, target.name), target)

    def leave_out(self, extensions: list[Extension], reason: str) -> None:
        warnings.warn(reason, stacklevel=1)
        self.extensions[:] = [extension for extension in self.extensions if extension not in extensions]


def configure(folder: str, *options: str) -> bool:
    return cmake(
        *("-S", str(ROOT), "-B", folder),
        *(["-GNinja"] if shutil.which("ninja") else []),
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        *options,
    )


def compile_in(folder: str) -> bool:
    return cmake("--build", folder, "--parallel", str(os.cpu_count() or 1))


def cmake(*arguments: str) -> bool:
    return bool(shutil.which("cmake")) and subprocess.run(["cmake", *arguments], check=False).returncode == 0


setup(
    packages=[*find_packages(include=["mage_fast", "mage_fast.*"]), *find_packages("kernels")],
    package_dir={"mage_fast": "mage_fast", "mage_kernels": "kernels/mage_kernels"},
    package_data={"mage_fast": ["py.typed", "reporting/page.html"], "mage_kernels": ["py.typed"]},
    ext_modules=CPU_MODULES + CUDA_MODULES,
    cmdclass={"build_ext": CMakeBuild},
)
