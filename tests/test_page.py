"""The server's page, end to end in Chromium."""

import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from http.server import ThreadingHTTPServer
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.helpers import make_scene
from tests.page_helpers import (
    add_files,
    download_opaque_boxes,
    download_result,
    drag_mouse,
    get_button,
    get_pixel_color,
    read_displayed_file,
    read_zip_names,
    to_page_position,
    wait_until_idle,
)
from tests.selection_helpers import COLORS, draw_rectangles
from tests.serve_helpers import (
    BOXES_IMAGE,
    GREEN,
    RED,
    TOKEN,
    RedPredictor,
    decode_image,
    encode_image,
    run_server,
)
from tests.test_hub import MockHubHandler
from wigseg.selection import extra
from wigseg.serve.access import AccessPolicy

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

MARKUP_FILE_NAME = "<img src=x onerror=alert(1)>.png"
DISPATCH_FILE_SCRIPT = """([type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(bytes)], `${type}.png`));
    dispatchEvent(type === "drop" ? new DragEvent(type, { dataTransfer: data })
                                  : new ClipboardEvent(type, { clipboardData: data }));
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=20_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser):
    """Open a new server's page. A script error, an alert or a request to another host fails the test."""

    def open_page(path="/", access=None, predictor=None, limits=(), url=None, **context_options):
        url = url or stack.enter_context(
            run_server(predictor or RedPredictor(), access, lambda name: RedPredictor(), **dict(limits))
        )
        page = stack.enter_context(browser.new_context(**context_options)).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "beforeunload" else errors.append(dialog),
        )
        page.on(
            "console",
            lambda message: "Content Security Policy" in message.text and errors.append(message.text),
        )
        page.on(
            "request",
            lambda request: url in request.url or request.url.startswith("data:") or errors.append(request),
        )
        page.goto(url + path)
        return page

    errors = []
    with ExitStack() as stack:
        yield open_page
    assert not errors


def test_page_selected_dropped_and_pasted_images_download_as_one_zip(open_page):
    page = open_page(limits={"held_photos": 2, "megabytes": 1})
    add_files(
        page,
        (MARKUP_FILE_NAME, encode_image(BOXES_IMAGE)),
        ("é.tif", encode_image(BOXES_IMAGE, "tiff")),
        ("É.png", encode_image(BOXES_IMAGE[::2, ::2])),
    )
    expect(page.locator("#file-name")).to_have_text(MARKUP_FILE_NAME)
    for event in ("drop", "paste"):
        page.evaluate(DISPATCH_FILE_SCRIPT, [event, list(encode_image(BOXES_IMAGE))])
    for name, content, message in (
        ("<b>.jpg", b"text", "<b>.jpg: "),
        ("big.png", bytes(2 * 10**6), "limit of 1 MB"),
    ):
        add_files(page, (name, content))
        expect(page.get_by_role("status")).to_contain_text(message)
        expect(get_button(page, "Try again")).to_be_hidden()
    get_button(page, "Close big.png").click()
    page.get_by_label("Type").select_option("jpeg")
    expect(page.get_by_label("White")).to_be_checked()
    with zipfile.ZipFile(download_result(page, "Download all 5").path()) as archive:
        names = [
            "_img src=x onerror=alert(1)_-cutout",
            "é-cutout",
            "É-cutout-2",
            "drop-cutout",
            "paste-cutout",
        ]
        assert archive.namelist() == [f"{name}.jpg" for name in names]
        images = [decode_image(archive.read(name)) for name in archive.namelist()]
    assert [len(image) for image in images] == [300, 300, 150, 300, 300]
    assert np.abs(images[0] - np.where(BOXES_IMAGE[..., :1] > 200, BOXES_IMAGE, 255.0)).mean() < 1
    expect(page.get_by_role("status")).to_contain_text("Not in the ZIP file: <b>.jpg")


def test_page_divider_shows_result_on_checkerboard_or_color(open_page):
    page, exif = open_page(), Image.Exif()
    exif[0x0112] = 6
    add_files(page, ("rotated.png", encode_image(np.rot90(BOXES_IMAGE), exif=exif)))
    assert get_pixel_color(page, 100, 20) == (128, 128, 128) and min(get_pixel_color(page, 340, 200)) > 220
    page.get_by_label("Color", exact=True).check()
    page.get_by_label("Background color").fill("#123456")
    assert get_pixel_color(page, 340, 200) == (0x12, 0x34, 0x56)
    page.get_by_role("slider").hover()
    page.mouse.down()
    page.mouse.move(*to_page_position(page, 395, 150))
    page.mouse.up()
    assert get_pixel_color(page, 340, 200) == COLORS["green"]
    page.get_by_label("Crop to the object").check()
    download = download_result(page)
    image = decode_image(download.path().read_bytes())
    assert download.suggested_filename == "rotated-cutout.png" and image.shape == (198, 138, 3)
    assert (tuple(image[0, 0]), tuple(image[90, 60])) == ((0x12, 0x34, 0x56), COLORS["red"])


def test_page_prompts_change_object_and_can_be_undone(open_page):
    page = open_page()
    add_files(page)
    get_button(page, "Add").click()
    page.mouse.click(*to_page_position(page, 230, 100))
    page.mouse.click(*to_page_position(page, 340, 200))
    assert download_opaque_boxes(page) == {"red", "blue", "green"}
    get_button(page, "Remove").click()
    page.mouse.click(*to_page_position(page, 340, 200))
    assert download_opaque_boxes(page) == {"red", "blue"}
    get_button(page, "Box").click()
    drag_mouse(page, GREEN[2:], GREEN[:2])
    assert download_opaque_boxes(page) == {"green"}
    for phrase, expected_boxes in (("blue box", {"blue"}), ("<i>cat", set())):
        page.get_by_label("Text prompt").fill(phrase)
        page.keyboard.press("Enter")
        assert download_opaque_boxes(page) == expected_boxes
    expect(page.get_by_role("status")).to_contain_text("Nothing matches '<i>cat'")
    page.get_by_label("Text prompt").press("Control+z")
    get_button(page, "Undo").click()
    assert download_opaque_boxes(page) == {"green"}
    page.keyboard.press("Control+Shift+z")
    assert download_opaque_boxes(page) == {"blue"}
    get_button(page, "Reset").click()
    assert download_opaque_boxes(page) == {"red"}


def test_page_keep_only_and_brushes_survive_reload(open_page):
    page = open_page()
    add_files(page)
    get_button(page, "Add").click()
    page.mouse.dblclick(*to_page_position(page, 230, 100))
    get_button(page, "Keep only").click()
    page.mouse.click(*to_page_position(page, 230, 100))
    assert download_opaque_boxes(page) == {"blue"}
    expect(get_button(page, "Download")).to_be_focused()
    for tool, start, end in (("Restore", (320, 200), (360, 200)), ("Erase", (200, 100), (260, 100))):
        get_button(page, tool).click()
        drag_mouse(page, start, end)
    page.get_by_label("Model").select_option("lite")
    page.get_by_label("Black").check()
    content = download_result(page).path().read_bytes()
    assert [tuple(decode_image(content)[y, x]) for x, y in ((340, 200), (340, 250), (230, 100))] == [
        COLORS["green"],
        *[(0, 0, 0)] * 2,
    ]
    page.route("**/result", lambda route: route.abort())  # The result needs no server.
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("lite")
    assert download_result(page).path().read_bytes() == content
    page.unroute("**/result")
    page.get_by_label("None", exact=True).check()
    for _ in range(5):
        get_button(page, "Undo").click()
    assert download_opaque_boxes(page) == {"red"}
    expect(get_button(page, "Undo")).to_be_disabled()
    get_button(page, "Close boxes.png").click()
    page.reload()
    expect(get_button(page, "Choose images")).to_be_visible()


def test_page_preview_is_the_saved_file(open_page):
    page = open_page()
    add_files(page)
    page.get_by_label("Crop to the object").check()
    assert read_displayed_file(page) == download_result(page).path().read_bytes()
    expect(page.locator("#image-size")).to_have_text("138 × 198")
    result_box, original_box = (
        page.locator(selector).bounding_box() for selector in (".after", ".before img")
    )
    assert (result_box["x"] - original_box["x"], original_box["width"]) == pytest.approx((31, 400), abs=0.1)
    page.get_by_label("Canvas").select_option("custom")
    for name, value in (("Width", "300"), ("Height", "200")):
        page.get_by_label(name).fill(value)
        page.keyboard.press("Tab")
    page.get_by_label("Shadow").select_option("drop")
    page.get_by_label("Type").select_option("jpeg")
    content = read_displayed_file(page)
    assert content == download_result(page).path().read_bytes() and decode_image(content).shape == (
        200,
        300,
        3,
    )
    get_button(page, "Add").click()
    page.mouse.click(*to_page_position(page, 340, 200))
    assert (
        content
        != download_result(page).path().read_bytes()
        == read_displayed_file(page, "#output-preview img")
    )
    page.get_by_label("Type").select_option("tiff")
    shown, saved = read_displayed_file(page, "#output-preview img"), download_result(page).path().read_bytes()
    assert Image.open(BytesIO(saved)).format == "TIFF" and np.array_equal(
        decode_image(shown), decode_image(saved)
    )


def test_page_failed_request_loses_no_result(open_page):
    page = open_page()
    add_files(page, *[(f"{index}.png", encode_image(BOXES_IMAGE)) for index in range(2)])
    page.route("**/result", lambda route: route.fulfill(status=500))
    get_button(page, "Add").click()
    page.mouse.click(*to_page_position(page, 230, 100))
    expect(page.get_by_role("status")).to_contain_text("status 500")
    assert read_displayed_file(page) == download_result(page).path().read_bytes()
    assert len(read_zip_names(download_result(page, "Download all 2"))) == 2
    page.unroute("**/result")
    get_button(page, "Try again").click()
    assert download_opaque_boxes(page) == {"red", "blue"}


def test_page_strip_marks_and_sorts_doubtful_and_empty_images(open_page):
    class UncertainPredictor(RedPredictor):
        def __call__(self, image, context=None):
            mask = super().__call__(image)
            return mask // 5 * 3 if len(mask) == 150 else mask

    page, downloads = open_page(predictor=(predictor := UncertainPredictor())), []
    images = {
        "good": BOXES_IMAGE,
        "doubt": BOXES_IMAGE[::2, ::2],
        "blank": BOXES_IMAGE * 0,
        "closed": BOXES_IMAGE,
    }
    add_files(page, *[(name, encode_image(image)) for name, image in images.items()])
    expect(page.locator("#batch-summary")).to_have_text("1 doubtful, 1 empty")
    get_button(page, "Worst first").click()
    expect(page.locator("#thumbnails li")).to_have_text(
        [re.compile(text) for text in ("empty.*blank", "doubtful.*doubt", "good", "closed")]
    )
    page.on("download", lambda download: downloads.append(download))
    predictor.unblocked.clear()
    page.route("**/result", lambda route: route.fulfill(status=503, headers={"Retry-After": "0.1"}))
    page.get_by_label("White").check()
    with page.expect_download():
        get_button(page, "Download all 3").click()
        get_button(page, "Close closed").click()
        predictor.unblocked.set()
        page.unroute("**/result")
    assert read_zip_names(downloads[0]) == ["good-cutout.png", "doubt-cutout.png"]
    get_button(page, "Download").dblclick(delay=50)
    download_result(page, "Download all 2")
    assert len(downloads) == 3


def encode_rotated_image(file_type, tag):
    exif = Image.Exif()
    exif[0x0112] = 6
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    return encode_image(np.rot90(BOXES_IMAGE), file_type, **{tag: exif if tag == "exif" else xmp})


def test_page_original_is_oriented_as_the_server_reads_it(open_page):
    page = open_page()
    for file_type, tag in (("jpeg", "xmp"), ("jpeg", "exif"), ("webp", "exif")):
        content = encode_rotated_image(file_type, tag)
        page.set_input_files("#files", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": content})
        get_button(page, "Before").click()
        wait_until_idle(page)
        expect(page.locator("#image-size")).to_have_text("400 × 300")
        assert get_pixel_color(page, 340, 200) == pytest.approx(COLORS["green"], abs=8)


def test_page_box_tool_pans_with_space_or_other_button(open_page):
    page = open_page(viewport={"width": 900, "height": 500})
    add_files(page)
    get_button(page, "Box").click()
    for _ in range(4):
        page.keyboard.press("+")
    for button in ("middle", "left"):
        left = page.locator(".after").bounding_box()["x"]
        drag_mouse(page, (200, 150), (180, 140), button)
        assert page.locator(".after").bounding_box()["x"] < left - 20
        page.keyboard.down("Space")
    expect(get_button(page, "Undo")).to_be_disabled()


def test_page_keyboard_only_selects_and_downloads(open_page):
    def tab_to_button(name):
        for _ in range(30):
            page.keyboard.press("Tab")
            if get_button(page, name).evaluate("button => button === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {name}")

    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    page = open_page()
    with page.expect_file_chooser() as chooser:
        tab_to_button("Choose images")
        press_keys("Enter")
    chooser.value.set_files(
        {"name": "boxes.png", "mimeType": "image/png", "buffer": encode_image(BOXES_IMAGE)}
    )
    wait_until_idle(page)
    page.get_by_role("slider").press("ArrowRight")
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuenow", "55")
    tab_to_button("Add")
    press_keys("Enter", "ArrowRight", "ArrowUp", "Enter")  # From the center, which is (200, 150).
    assert download_opaque_boxes(page) == {"red", "blue"}
    tab_to_button("Box")
    press_keys("Enter", *["ArrowRight"] * 4, "Enter", *["ArrowRight"] * 4, *["ArrowDown"] * 7, "Enter")
    assert download_opaque_boxes(page) == {"green"}


def test_page_8k_image_at_100_percent_is_pixel_exact(open_page):
    image = draw_rectangles((4320, 7680), ("red", (3835, 2100, 3900, 2200)))
    image[2150:2170:2, 3850:3870:2, 2] = 55
    page = open_page(device_scale_factor=2, viewport={"width": 900, "height": 600})
    add_files(page, ("8k.png", encode_image(image, compress_level=1)))
    get_button(page, "After").click()
    page.keyboard.press("1")
    expect(page.locator("#zoom")).to_have_text("100%")
    screenshot = decode_image(page.locator("#viewport").screenshot())[..., :3]
    top, left = np.argwhere((screenshot == image[2150, 3850]).all(2))[0]
    assert np.array_equal(screenshot[top - 10 : top + 30, left - 10 : left + 30], image[2140:2180, 3840:3880])


@pytest.mark.parametrize(("width", "height"), [(360, 700), (844, 340)])
def test_page_phone_viewport_fits_controls_and_accepts_touch(open_page, width, height):
    page = open_page(viewport={"width": width, "height": height}, has_touch=True, is_mobile=True)
    add_files(page, *[("long " * 40 + ".png", encode_image(BOXES_IMAGE))] * 2)
    edges = page.locator("button:visible, input:visible").evaluate_all(
        "controls => controls.map((control) => control.getBoundingClientRect().right)"
    )
    assert max(edges) <= width == page.evaluate("document.documentElement.scrollWidth")
    assert page.locator(".after").bounding_box()["height"] > 250
    get_button(page, "Add").tap()
    page.touchscreen.tap(*to_page_position(page, 230, 100))
    assert download_opaque_boxes(page) == {"red", "blue"}
    page.route("**/result", lambda route: route.fulfill(status=500))
    page.get_by_label("Type").scroll_into_view_if_needed()
    page.get_by_label("Type").select_option("webp")
    expect(get_button(page, "Try again")).to_be_in_viewport(ratio=1)


def test_page_status_reports_progress_and_connection_errors(open_page):
    page = open_page(predictor=(predictor := RedPredictor()))
    page.route("**/api/photos", lambda route: route.abort(), times=3)
    add_files(page)
    expect(page.get_by_role("status")).to_contain_text("The connection was lost 3 times")
    page.route("**/result", lambda route: route.fulfill(status=503, headers={"Retry-After": "0.1"}))
    get_button(page, "Try again").click()
    expect(page.get_by_role("status")).to_contain_text("The server is busy")
    predictor.unblocked.clear()
    page.unroute("**/result")
    expect(page.get_by_role("status")).to_have_text("Cutting out…")
    predictor.unblocked.set()
    wait_until_idle(page)
    assert download_opaque_boxes(page) == {"red"}


def test_page_frozen_server_is_reported_and_work_resumes(open_page):
    page = open_page()
    add_files(page)
    page.clock.install()
    page.route("**/api/**", lambda route: None)  # It never responds.
    page.get_by_label("Crop to the object").check()
    for _ in range(2):
        with page.expect_request("**/api/health"):
            page.clock.run_for(9000)
    expect(page.get_by_role("status")).to_contain_text("The server is not responding")
    page.unroute("**/api/**")
    expect(page.locator("#image-size")).to_have_text("138 × 198")


def test_page_without_storage_warns_and_works(open_page):
    page = open_page()
    page.evaluate(
        "IDBObjectStore.prototype.put = () => { throw new DOMException('', 'QuotaExceededError') }; 0"
    )
    add_files(page)
    expect(page.get_by_role("status")).to_contain_text("a reload would lose work")
    assert download_opaque_boxes(page) == {"red"}
    with page.expect_event("dialog"):
        page.reload()


@pytest.fixture
def start_lite_server(tmp_path):
    """Run `wigseg serve --model lite` as a process with an empty cache, and a failing hub."""

    @contextmanager
    def start_server(port):
        command = [sys.executable, "-m", "wigseg", "serve", "--model", "lite", "--port", str(port)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                lines = iter(process.stdout)
                url = next(line for line in lines if line.startswith("The page")).split()[-1].rstrip("/")
                yield url
            finally:
                process.kill()

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as hub:
        hub.status_code, hub.downloaded_paths = 403, []
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "TRANSFORMERS_", "WIGSEG_"))
            and not name.lower().endswith("_proxy")
        } | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        yield start_server
        hub.shutdown()


def test_page_lite_model_survives_killed_server_reload_and_failing_hub(open_page, start_lite_server):
    image, held_routes = draw_rectangles((300, 400), ("red", (120, 60, 280, 240))), []
    with start_lite_server(0) as url:
        page = open_page(url=url)
        page.set_default_timeout(120_000)
        add_files(page, ("0.png", encode_image(image)))
        get_button(page, "Erase").click()
        drag_mouse(page, (160, 150), (240, 150))
        corrected = download_result(page).path().read_bytes()
        assert decode_image(corrected)[[20, 100, 150], 200, 3].tolist() == [0, 255, 0]
        page.route("**/result", lambda route: held_routes.append(route), times=1)
        with page.expect_request("**/result"):
            files = [(f"{seed}.png", encode_image(make_scene(seed=seed)[0])) for seed in (1, 2)]
            page.set_input_files(
                "#files", [{"name": name, "mimeType": "", "buffer": data} for name, data in files]
            )
    expect(page.get_by_role("status")).to_contain_text("The server is not responding")
    expect(page.locator("li[data-state=failed]")).to_have_count(0)
    assert read_zip_names(download_result(page, "Download all 3")) == ["0-cutout.png"]
    with start_lite_server(url.rpartition(":")[2]):
        expect(page.locator("li[data-state=waiting], li[data-state=busy]")).to_have_count(0, timeout=120_000)
        expect(page.locator("li[data-state=failed]")).to_have_count(0)
        page.reload()
        expect(page.locator("#thumbnails li")).to_have_count(3)
        page.get_by_label("Text prompt").fill("red box")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("Cannot download", timeout=120_000)
        expect(page.get_by_label("Text prompt")).to_have_value("red box")
        assert download_result(page).path().read_bytes() == corrected
        page.get_by_label("Type").select_option("tiff")  # The new process applies the stroke again.
        assert np.array_equal(
            decode_image(download_result(page).path().read_bytes()), decode_image(corrected)
        )


def test_page_without_select_extra_disables_only_prompts(open_page, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    page = open_page()
    add_files(page)
    expect(get_button(page, "Add")).to_be_disabled()
    expect(page.locator("#hint")).to_contain_text('pip install ".[select]"')
    get_button(page, "Restore").click()
    drag_mouse(page, (230, 100), (240, 100))
    assert decode_image(download_result(page).path().read_bytes())[100, [100, 235, 340], 3].tolist() == [
        255,
        255,
        0,
    ]


def test_page_token_is_read_from_url_or_dialog(open_page):
    page = open_page(f"/#token={TOKEN}", AccessPolicy(TOKEN))
    add_files(page)
    assert download_opaque_boxes(page) == {"red"} and TOKEN not in page.url
    page.evaluate("sessionStorage.clear()")
    page.get_by_label("Blur").check()
    page.get_by_label("Token").fill(TOKEN)
    get_button(page, "Continue").click()
    wait_until_idle(page)
    background_color = get_pixel_color(page, 300, 280)
    assert background_color != get_pixel_color(page, *RED[:2]) and max(background_color) < 200


def test_api_docs_page_uses_no_other_host(open_page):
    page = open_page("/api")
    page.get_by_text("Remove Background").click()
    get_button(page, "Try it out").click()
    image = {"name": "boxes.png", "mimeType": "image/png", "buffer": encode_image(BOXES_IMAGE)}
    page.locator("[data-property-name=file] input").set_input_files(image)
    with page.expect_response("**/api/remove") as response_info:
        get_button(page, "Execute").click()
    assert response_info.value.status == 200 and response_info.value.headers["content-type"] == "image/png"
