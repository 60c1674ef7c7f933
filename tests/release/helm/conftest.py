from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.release.helm.images import DOCKERFILES, Image


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A future of each image, so that they install side by side while other tests run."""
    folders = {name: tmp_path_factory.mktemp(name) for name in DOCKERFILES}
    with ThreadPoolExecutor() as pool:
        yield {name: pool.submit(Image(name, folder).build) for name, folder in folders.items()}
    # Gigabytes that pytest would keep. One thread can take over a minute on a disk that discards as it deletes.
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(Path.unlink, [path for each in folders.values() for path in each.rglob("*") if path.is_file()]))


@pytest.fixture(scope="session", autouse=True)
def _install_images_early(request):
    if any("images" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("images")
