"""Build csrc/ with CMake. Where that fails the package installs without its C++ back end."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


def get_generator_arguments() -> list[str]:
    if sys.platform == "win32" and "CXX" not in os.environ:
        return ["-TClangCL"]  # Visual Studio's Clang, which needs no developer prompt
    return ["-GNinja"] if shutil.which("ninja") else []


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        configure = [
            "cmake",
            f"-S{Path(__file__).parent.resolve()}",
            f"-B{self.build_temp}",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE={target.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *get_generator_arguments(),
        ]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", self.build_temp, "--config", "Release"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


setup(
    packages=[
        *find_packages(include=["divide_fast*"]),
        "divide_fast.kernels",
        *(f"divide_fast.kernels.{name}" for name in find_packages("kernels")),
    ],
    package_dir={"divide_fast": "divide_fast", "divide_fast.kernels": "kernels"},
    package_data={"": ["py.typed", "*.css", "*.html", "*.js", "*.pyi"]},
    ext_modules=[Extension("divide_fast._C", sources=[], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
