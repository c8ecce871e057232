#!/usr/bin/env python3
"""Builds and runs the project in consumer/ outside the checkout, as a user would. Every path has a space in it.

usage: builds.py include|subproject|fetched|installed TUTTI_RUN DOUBLE NCCL_HEADER TOOLKIT

DOUBLE is the double of CUDA and NCCL as a libnccl.so.2.
"""
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import tempfile

CHECKOUT = pathlib.Path(__file__).resolve().parents[2]
route = sys.argv[1]
TUTTI_RUN, DOUBLE, NCCL_HEADER, TOOLKIT = (pathlib.Path(name).absolute() for name in sys.argv[2:])
NVCC = TOOLKIT / "bin/nvcc"
MPIRUN = [CHECKOUT / "tests/support/own_mpi_session.sh", "mpirun", "-n", "3"]
CHOICES = ("NCCL_ROOT", "NCCL_HOME", "CONDA_PREFIX", "VIRTUAL_ENV", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in CHOICES}
ENVIRONMENT |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_rmaps_base_oversubscribe": "1"}


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            print(f"skipped: there is no {program}")
            sys.exit(77)


def run(*command, says=(), fails=False, **variables):
    """Runs the command, checks its status and what it says, and returns that."""
    command = [str(word) for word in command]
    print("$", shlex.join(command), flush=True)
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    unwrapped = " ".join(result.stdout.split())
    missing = [part for part in says if part not in unwrapped]
    if (result.returncode != 0) != fails or missing:
        sys.exit(f"{result.stdout}\nThe status was {result.returncode}. Missing from the output: {missing}")
    return result.stdout


def all_reduced(place=None):
    return [f"rank {rank} of 3 has 6" for rank in range(3)] + ([f"nccl.h is from {place}"] if place else [])


def install_nccl(place, root, link=False):
    (root / "include").mkdir(parents=True)
    (root / "include/nccl.h").write_text(f'#include "{NCCL_HEADER}"\n#define NCCL_PLACE "{place}"\n')
    (root / "lib").mkdir()
    shutil.copy(DOUBLE, root / "lib/libnccl.so.2")
    (root / "lib/libbeside_nccl.a").write_text("!<arch>\n")  # stands for conda's libstdc++, which the linker must find
    if link:
        (root / "lib/libnccl.so").symlink_to("libnccl.so.2")
    return root


def check_uses(program, place, root):
    run(program, says=[f"nccl.h is from {place}", f"the library is {root}/lib/libnccl.so.2"])


def check_separate(launcher: list[str | pathlib.Path], program: str, *back_ends: str) -> None:
    """Runs a build of separate.cpp."""
    sums = [f"{back_end}: {line}" for back_end in back_ends for line in all_reduced()]
    run(*launcher, program, CHECKOUT / "tests/data/nanotron-tp2", says=[*sums, "it holds embed.weight", "compiled only its own code"])


def repository():
    """A git repository of the working tree."""
    folder = top / "tutti repository"
    shutil.copytree(CHECKOUT, folder, ignore=lambda parent, names: [
        name for name in names if name in (".git", "__pycache__") or (parent == str(CHECKOUT) and name.startswith("build"))])
    run("git", "init", "--quiet", "--initial-branch=main", folder)
    run("git", "-C", folder, "add", "--all")
    run("git", "-C", folder, "-c", "user.name=A user", "-c", "user.email=user@example.com", "commit", "--quiet", "--message=tutti")
    return folder


def with_include_flag():
    need("g++", "clang++-19")
    include = f"-I{CHECKOUT}/include"
    for compiler in ("g++", "clang++-19"):
        run(compiler, "-std=c++20", include, source, "-o", "on_host")
        run(TUTTI_RUN, "-n", "3", "./on_host", says=all_reduced())

    run("clang++-19", "-std=c++20", include, "-DTUTTI_SEPARATE_COMPILATION", project / "separate.cpp", project / "implementation.cpp", "-o", "separate")
    check_separate([TUTTI_RUN, "-n", "3"], "./separate", "Host")

    run(NVCC, "-std=c++20", include, f"-I{wheel}/include", "-DON_NCCL", "-x", "cu", source, "-o", "on_nccl",
        "-cudart=shared", f"-L{wheel}/lib", "-l:libnccl.so.2")
    run(TUTTI_RUN, "-n", "3", "./on_nccl", says=all_reduced("the wheel"), LD_LIBRARY_PATH=f"{wheel}/lib:{TOOLKIT}/lib64")
    run(TUTTI_RUN, "-n", "3", "./on_nccl", fails=True, says=["was compiled with NCCL", "but has loaded 2.17.5"],
        LD_LIBRARY_PATH=f"{wheel}/lib:{TOOLKIT}/lib64", TUTTI_DOUBLE_NCCL_VERSION=21705)

    def check_first_error(header, flags, message):
        output = run("g++", "-E", "-o", os.devnull, "-xc++", include, *flags, CHECKOUT / "include/tutti" / header, fails=True)
        assert message in next(line for line in output.splitlines() if "error" in line), output

    check_first_error("tutti.hpp", ["-std=c++17"], "tutti needs C++20")
    check_first_error("nccl.hpp", ["-std=c++20", "-nostdinc"], "needs CUDA")
    check_first_error("mpi.hpp", ["-std=c++20", "-nostdinc"], "needs MPI")
    (top / "cuda_runtime_api.h").touch()
    check_first_error("nccl.hpp", ["-std=c++20", "-nostdinc", f"-I{top}"], "needs NCCL")


def as_subproject():
    need("git", "mpirun")
    (project / "subprojects").mkdir()
    (project / "subprojects/tutti.wrap").write_text(
        f"[wrap-git]\nurl = {repository().as_uri()}\nrevision = main\n\n"
        "[provide]\ndependency_names = tutti, tutti-nccl, tutti-mpi, tutti-separate, tutti-nccl-separate, tutti-mpi-separate\n"
        "program_names = tutti-run\n")
    setup = ["meson", "setup", "--force-fallback-for=tutti", "-Ddebug=false", f"--prefix={top}/prefix"]

    output = run(*setup, "build", project, f"-Dtutti:nccl_path={wheel}", CONDA_PREFIX=conda)
    assert "catch2" not in output.lower(), output
    run("meson", "test", "-C", "build", "--verbose", says=[*all_reduced("the wheel"), "Ok: 2 "])
    run("meson", "compile", "-C", "build")
    built = sorted(path.name for path in pathlib.Path("build/subprojects").rglob("*.o"))
    assert built == ["tutti-run_main.cpp.o"], built
    run(*MPIRUN, "build/on_mpi", says=all_reduced())
    run("ninja", "-C", "build", "separate_all")
    check_separate(MPIRUN, "build/separate_all", "Host", "Mpi", "Nccl")
    run("meson", "install", "-C", "build", "--skip-subprojects")
    check_uses("prefix/bin/which_nccl", "the wheel", wheel)

    run(*setup, "with conda", project, "-Dnvcc=true", "-Dwarning_level=2", CONDA_PREFIX=conda, CUDACXX=NVCC)
    run("ninja", "-C", "with conda", "which_nccl")
    check_uses("with conda/which_nccl", "conda", conda)

    run(*setup, "wrong path", project, f"-Dtutti:nccl_path={project}", fails=True, says=[f"the option nccl_path: {project} has no include/nccl.h"])
    without = [f"-Dtutti:toolkit={toolkit_without_nccl()}", f"-Dcpp_args={shlex.quote(f'-I{header_alone()}')}"]
    run(*setup, "absent", project, *without, says=["There is no tutti-nccl. NCCL was not found."], **no_wheel())
    run(*setup, "required", project, *without, "-Dtutti:cuda=enabled", fails=True, says=["ERROR: Problem encountered: NCCL was not found."], **no_wheel())


def fetched() -> None:
    need("git", "cmake", "mpirun")
    (top / "no meson").mkdir()
    (top / "no meson/meson").symlink_to(shutil.which("false"))
    path = f"{top}/no meson:{os.environ['PATH']}"
    configure = ["cmake", "-GNinja", "-S", project, "-DLANGUAGES=CXX", f"-DNCCL_ROOT={wheel}"]

    run(*configure, "-B", "fetched", f"-DREPOSITORY={repository().as_uri()}", PATH=path, says=[f"tutti::nccl uses {wheel}/lib"])
    run("cmake", "--build", "fetched", "--target", "tutti-run", "on_host", "separate_all", PATH=path)
    run("ctest", "--test-dir", "fetched", "--verbose", says=[*all_reduced(), "0 tests failed out of 1"])
    check_separate(MPIRUN, "fetched/separate_all", "Host", "Mpi", "Nccl")
    run("ninja", "-C", "fetched", "-t", "commands", "tutti-run", says=["-DTUTTI_NCCL_HEADER_VERSION=2", f"-rpath={wheel}/lib:"])

    run(*configure, "-B", "added", f"-DCHECKOUT={CHECKOUT}", "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON", PATH=path, says=["There is no tutti::mpi."])
    run("cmake", "--build", "added", "--target", "which_nccl", PATH=path)
    check_uses("added/which_nccl", "the wheel", wheel)
    assert "src/host.cpp" not in run("ninja", "-C", "added", "-t", "commands", "all")


def toolkit_without_nccl():
    folder = top / "bare toolkit"
    for part in ("bin", "include", "lib64"):
        (folder / part).mkdir(parents=True)
        for entry in (TOOLKIT / part).iterdir():
            if "nccl" not in entry.name:
                (folder / part / entry.name).symlink_to(entry)
    return folder


def header_alone():
    """A folder that hides the system's NCCL from the compiler."""
    folder = top / "header alone/include"
    folder.mkdir(parents=True)
    (folder / "nccl.h").touch()
    return folder


def no_wheel():
    """Variables that hide this machine's wheels from Python."""
    (top / "no wheel").mkdir(exist_ok=True)
    (top / "no wheel/nvidia.py").touch()
    return {"PYTHONPATH": top / "no wheel"}


def install_archive():
    """Installs what `meson dist` makes, and then moves the installation and removes all that it came from."""
    checkout = repository()
    run("meson", "setup", "dist", checkout, "-Dtests=none")
    run("meson", "dist", "-C", "dist", "--no-tests", "--formats=gztar")
    (archive,) = pathlib.Path("dist/meson-dist").glob("tutti-*.tar.gz")
    shutil.unpack_archive(archive, "unpacked")
    (sources,) = pathlib.Path("unpacked").iterdir()
    run("meson", "setup", "release", sources, "-Dtests=none", "-Doptimization=0", f"--prefix={top}/first prefix", f"-Dnccl_path={wheel}")
    run("meson", "install", "-C", "release")
    for folder in (checkout, "dist", "unpacked", "release"):
        shutil.rmtree(folder)
    return (top / "first prefix").rename(top / "moved prefix"), sources.name.removeprefix("tutti-")


def through_pkg_config(prefix, version):
    def query(*arguments):
        return shlex.split(run("pkg-config", *arguments, PKG_CONFIG_PATH=prefix / "share/pkgconfig"))

    assert query("--modversion", "tutti") == [version]
    tutti_run = pathlib.Path(*query("--variable=bindir", "tutti"), "tutti-run")
    for module, define, launcher, place in [
        ("tutti", "-DON_HOST", [tutti_run, "-n", "3"], None),
        ("tutti-nccl", "-DON_NCCL", [tutti_run, "-n", "3"], "the wheel"),
        ("tutti-mpi", "-DON_MPI", MPIRUN, None),
    ]:
        run("g++", "-std=c++20", define, source, "-o", module, *query("--cflags", "--libs", module))
        run(*launcher, f"./{module}", says=all_reduced(place))
        (implementation,) = query("--variable=implementation", module)
        assert f"<tutti/{module.removeprefix('tutti-')}.hpp>" in pathlib.Path(implementation).read_text()
    # nvcc takes every flag, but would split the run path at its spaces.
    both = query("--cflags", "--libs", "tutti-nccl", "tutti-mpi")
    run(NVCC, "--dryrun", source, *both)
    run(NVCC, "-x", "cu", "-c", project / "which_nccl.cpp", *query("--cflags", "tutti-nccl"))
    run("g++", "which_nccl.o", "-o", "which_nccl", *both)
    check_uses("./which_nccl", "the wheel", wheel)

    run("meson", "setup", "meson", project, f"-Dpkg_config_path={prefix}/share/pkgconfig", PATH=f"{prefix}/bin:{os.environ['PATH']}")
    run("ninja", "-C", "meson", "which_nccl", "separate")
    check_uses("meson/which_nccl", "the wheel", wheel)
    check_separate([tutti_run, "-n", "3"], "meson/separate", "Host")


def through_cmake(prefix, version):
    def configure(folder, request, *options, languages="CXX", **expectations):
        run("cmake", "-GNinja", "-S", project, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", f"-DLANGUAGES={languages}",
            f"-DREQUEST={request}", *options, **expectations)

    # tutti was installed with the wheel, but the consumer's machine decides.
    configure("cmake", f"{version};COMPONENTS;nccl;mpi", f"-DCMAKE_CUDA_COMPILER={NVCC}", "-DCMAKE_CUDA_ARCHITECTURES=80",
              languages="CXX;CUDA", CONDA_PREFIX=conda)
    run("cmake", "--build", "cmake", "--target", "all", "separate")
    check_separate([prefix / "bin/tutti-run", "-n", "3"], "cmake/separate", "Host")
    run("ninja", "-C", "cmake", "-n", "separate_all", says=["libtutti-nccl-separate.a", "libtutti-mpi-separate.a"])
    run("ctest", "--test-dir", "cmake", "--verbose", says=[*all_reduced("conda"), "0 tests failed out of 2"])
    run(*MPIRUN, "cmake/on_mpi", says=all_reduced())

    configure("again", "", f"-DNCCL_ROOT={wheel}", CONDA_PREFIX=conda, says=[f"tutti::nccl uses {wheel}/lib/libnccl.so.2"])
    run("cmake", "--build", "again", "--target", "which_nccl")
    run("cmake", "--install", "again", "--prefix", top / "consumer prefix")
    check_uses("consumer prefix/bin/which_nccl", "the wheel", wheel)

    configure("again", "COMPONENTS;nccl", f"-DNCCL_ROOT={project}", fails=True, says=[f"-DNCCL_ROOT: {project} has no include/nccl.h"])
    configure("again", "COMPONENTS;nccl", "-DNCCL_ROOT=", f"-DCMAKE_PREFIX_PATH={prefix};{conda}", NCCL_HOME=project,
              says=[f"tutti::nccl uses {conda}/lib", f"passed over: the variable NCCL_HOME: {project} has no"])
    configure("again", "COMPONENTS;gloo", fails=True, says=["There is no tutti::gloo", "host, nccl and mpi"])
    for request, fits in [("0.0.1", True), (f"{version};EXACT", True), (f"0...{version}", True), (f"0...<{version}", False), (f"{version}.1", False)]:
        configure("again", f"{request};COMPONENTS;host", fails=not fits, says=[] if fits else [f"version: {version}"])

    without = [f"-DCUDAToolkit_ROOT={toolkit_without_nccl()}", f'-DCMAKE_CXX_FLAGS=-I"{header_alone()}"', "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON"]
    absent = ["There is no tutti::nccl. NCCL was not found.", "There is no tutti::mpi. MPI was not found."]
    configure("absent", "", *without, says=absent, **no_wheel())
    configure("absent", "COMPONENTS;nccl;mpi", fails=True, says=absent, **no_wheel())


def installed():
    need("git", "pkg-config", "cmake", "mpirun")
    installation = install_archive()
    through_pkg_config(*installation)
    through_cmake(*installation)


with tempfile.TemporaryDirectory(prefix="tutti ") as name:
    top = pathlib.Path(name).resolve()
    os.chdir(top)
    project = shutil.copytree(CHECKOUT / "tests/project/consumer", top / "my project")
    source = project / "all_reduce.cpp"
    wheel = install_nccl("the wheel", top / "site packages/nvidia/nccl")
    conda = install_nccl("conda", top / "conda env", link=True)
    {"include": with_include_flag, "subproject": as_subproject, "fetched": fetched, "installed": installed}[route]()
