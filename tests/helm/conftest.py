import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helm.images import DOCKERFILES, Image


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A future of each image, so that they install side by side while other tests run."""
    folders = {name: tmp_path_factory.mktemp(name) for name in DOCKERFILES}
    with ThreadPoolExecutor() as pool:
        yield {name: pool.submit(Image(name, folder).build) for name, folder in folders.items()}
    for folder in folders.values():
        shutil.rmtree(folder)


@pytest.fixture(scope="session", autouse=True)
def _install_images_early(request):
    if any("images" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("images")
