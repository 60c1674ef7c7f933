"""Finding Redis, MinIO and Triton, without Docker, conda or root."""

import asyncio
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from filelock import FileLock

import remory
from remory.errors import ConfigError

MODEL_REPOSITORY = Path(remory.__file__).parents[1] / "model_repo"
_PACKAGES = {"redis-server": "redis-server=8", "minio": "minio-server"}
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def path_of(name: str, cache: Path) -> Path:
    return Path(shutil.which(name) or cache / name / "bin" / name).absolute()


def fetch_unless_present(name: str, cache: Path, report: Callable[[str], None]) -> None:
    if not shutil.which(name):
        fetch(name, _PACKAGES[name], cache, report)


def fetch(name: str, package: str, cache: Path, report: Callable[[str], None]) -> Path:
    """Fetch a conda-forge package into `cache`, once, and return the path of its program."""
    prefix = cache / name
    complete = prefix / ".complete"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not complete.exists():
            report(f"Fetching {name} from conda-forge into {cache}")
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install(package, prefix, cache))
            except Exception as error:  # Rattler's errors share no base class.
                raise ConfigError(f"fetching {name} from conda-forge failed: {error}") from error
            complete.touch()
    return prefix / "bin" / name


async def _install(package: str, prefix: Path, cache: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    gateway = Gateway(cache_dir=cache / "repodata")
    records = await solve(
        ["conda-forge"], [package], gateway=gateway, virtual_packages=VirtualPackage.detect()
    )
    await install(records, target_prefix=prefix, cache_dir=cache / "packages", show_progress=False)


def why_triton_cannot_run() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        here = f"{sys.platform} on {platform.machine()}"
        return f"Triton's wheel is for Linux on x86-64, and this is {here}"
    libc, version = platform.libc_ver()
    if libc != "glibc" or [int(part) for part in version.split(".")[:2]] < [2, 35]:
        return "Triton's wheel needs glibc 2.35 or later"
    if find_spec("pytriton") is None:
        return "Triton's wheel, nvidia-pytriton, is not installed (it needs Python 3.11 or 3.12)"
    if not np.__version__.startswith("1."):
        return f"Triton's wheel needs numpy 1, and {np.__version__} is installed"
    folders = {sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib"}
    if not any(Path(folder, f"libpython{_PYTHON}.so.1.0").exists() for folder in folders):
        return f"Triton needs libpython{_PYTHON}.so, which this Python lacks"
    return None


def prepare_triton(folder: Path) -> Path:
    """Link `models` and `backends` into `folder`, and return the server's path.

    The Python backend is given the stub that was built for this Python.
    """
    spec = find_spec("pytriton")
    assert spec and spec.origin, "why_triton_cannot_run() was not consulted"  # noqa: PT018
    root = Path(spec.origin).parent / "tritonserver"
    (folder / "models").symlink_to(MODEL_REPOSITORY)
    backends = folder / "backends"
    (backends / "python").mkdir(parents=True)
    stub = root / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    for file in [*(root / "backends" / "python").glob("*.*"), stub]:
        (backends / "python" / file.name).symlink_to(file)
    return root / "bin" / "tritonserver"
