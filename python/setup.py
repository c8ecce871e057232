"""Builds the extension against the PyTorch that is installed."""

import os
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist
from torch.utils.cpp_extension import include_paths, library_paths

HERE = Path(__file__).resolve().parent
# A source distribution has its own copy of tutti's headers.
INCLUDE = HERE / "include" if (HERE / "include").exists() else HERE.parent / "include"


class SourceDistribution(sdist):  # type: ignore[misc]
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        self.copy_tree(str(INCLUDE), str(Path(base_dir, "include")))
        self.copy_tree(str(HERE / "src"), str(Path(base_dir, "src")))


class BuildPython(build_py):  # type: ignore[misc]
    def run(self) -> None:
        """PyTorch's C++ interface changes with each release, so the package records which one it fits."""
        super().run()
        Path(self.build_lib, "tutti_torch/_built_for.py").write_text(f'TORCH_VERSION = "{torch.__version__}"\n')


extension = Extension(
    "tutti_torch._extension",
    sources=["src/communicator.cpp", "src/module.cpp"],
    depends=[os.fspath(path) for folder in (HERE / "src", INCLUDE) for path in folder.rglob("*.hpp")],
    include_dirs=[str(INCLUDE)],
    library_dirs=library_paths(),
    libraries=["c10", "torch_cpu", "torch_python"],
    extra_compile_args=[
        "-std=c++20",
        "-O2",
        "-g0",
        "-fvisibility=hidden",
        *(f"-isystem{path}" for path in include_paths()),
    ],
    language="c++",
)
setup(ext_modules=[extension], cmdclass={"sdist": SourceDistribution, "build_py": BuildPython})
