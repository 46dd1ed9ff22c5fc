import gc
import os
import shutil

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Tests run side by side on few cores.
# Otherwise each process that compiles would first build and load a test program for each of the
# CPU's instruction sets. The generated code is the same.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
if not shutil.which("nvidia-smi"):  # Triton reads this once, when it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked:
        import torch

        for item in [] if torch.cuda.is_available() else marked:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Measuring collects garbage often, and each time would walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[no_network])


@pytest.fixture
def page(browser):
    """The test fails if its page logs an error, opens a dialog or asks another host."""
    faults = []
    with browser.new_context(
        viewport={"width": 1280, "height": 900}, color_scheme="null"
    ) as context:
        page = context.new_page()
        local = ("file:", "data:", "blob:", "http://127.0.0.1:")
        page.on("request", lambda it: it.url.startswith(local) or faults.append(it.url))
        page.on("console", lambda it: it.type != "error" or faults.append(it.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield page
    assert not faults
