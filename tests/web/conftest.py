import os
import shutil
from importlib.util import find_spec

import pytest

from api.shop import write_model
from nearkin import Gallery
from nearkin.sample import get_sample_directory
from servers import run_server
from web import gallery_fixtures

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="package")
def browser():
    """The system's Chromium, or its Firefox with NEARKIN_BROWSER=firefox."""
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=180_000)
    with api.sync_playwright() as playwright:
        if os.environ.get("NEARKIN_BROWSER") == "firefox":
            firefox = shutil.which("firefox-esr") or shutil.which("firefox")
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
            return
        # The full browser also renders its own user interface for each context, at 2 CPU-seconds or more.
        names = "chromium-headless-shell", "chromium", "chromium-browser"
        chromium = next(filter(None, map(shutil.which, names)), None)
        if not chromium:
            pytest.skip("there is no chromium on PATH")
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture(scope="package")
def gallery_root(tmp_path_factory):
    gallery_root = tmp_path_factory.mktemp("galleries")
    gallery_fixtures.build_vectors(gallery_root / "vectors")
    shutil.copytree(gallery_root / "vectors", gallery_root / "live")
    gallery_fixtures.build_noise(gallery_root / "noise", tmp_path_factory.mktemp("numbered"))
    Gallery.create(gallery_root / "empty", 4)
    if find_spec("onnx") and find_spec("onnxruntime"):
        gallery_fixtures.build_photos(gallery_root / "photos", tmp_path_factory.mktemp("scratch"))
        shutil.copytree(gallery_root / "photos", gallery_root / "live-photos")
    return gallery_root


@pytest.fixture
def photo_gallery(gallery_root):
    if not (gallery_root / "photos").exists():
        pytest.skip("onnx and onnxruntime are not installed")


@pytest.fixture(scope="package")
def server(gallery_root):
    """`vectors` is the default gallery."""
    with run_server(*sorted(gallery_root.iterdir(), reverse=True), get_sample_directory()) as server:
        yield server


@pytest.fixture(scope="package")
def secured_server(tmp_path_factory, gallery_root):
    """A server with keys, of the sample, `vectors` and `people`. Its client has the write key."""
    people = tmp_path_factory.mktemp("locked") / "people"
    gallery_fixtures.build_people(people)
    with run_server(
        get_sample_directory(),
        gallery_root / "vectors",
        people,
        "--read-only-key",
        gallery_fixtures.READ_KEY,
        "--api-key",
        gallery_fixtures.WRITE_KEY,
    ) as server:
        server.client.headers["Authorization"] = f"Bearer {gallery_fixtures.WRITE_KEY}"
        yield server


@pytest.fixture(scope="package")
def model_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "colour.onnx")


@pytest.fixture(scope="package")
def root_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="package")
def root_server(root_directory, model_path):
    """A server that starts with an empty root and a generated key."""
    with run_server("--root", root_directory, "--allow-model", model_path) as server:
        yield server


@pytest.fixture
def visit(browser, server):
    """Opens pages in isolated contexts. Fails on a CSP violation, a script error or an external request."""
    contexts, violations = [], []

    def open_page(path="/", target=server, **options):
        context = browser.new_context(base_url=target.url, **options)
        contexts.append(context)
        context.set_default_timeout(180_000)
        context.expose_function("reportViolation", lambda text: violations.append(text))
        context.add_init_script(
            "addEventListener('securitypolicyviolation', (event) => reportViolation(event.violatedDirective))"
        )
        allowed_prefixes = (f"{target.url}/", f"blob:{target.url}/", "data:")
        context.on(
            "request",
            lambda request: request.url.startswith(allowed_prefixes) or violations.append(request.url),
        )
        page = context.new_page()
        page.on("pageerror", lambda error: violations.append(error.message))
        page.goto(path)
        return page

    yield open_page
    for context in contexts:
        for page in context.pages:
            if page.evaluate("window.injected || document.querySelector('[onerror], main script')"):
                violations.append("data was parsed as HTML")
        context.close()
    assert not violations
