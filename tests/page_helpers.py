"""Actions on the server's page, through Playwright."""

import zipfile

from playwright.sync_api import expect

from tests.serve_helpers import BOXES_IMAGE, decode_image, encode_image, find_opaque_boxes


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def wait_until_idle(page):
    expect(page.locator("#status-bar.busy, li[data-state=waiting], li[data-state=busy]")).to_have_count(0)


def add_files(page, *files):
    files = [{"name": name, "mimeType": "", "buffer": content} for name, content in files]
    page.set_input_files(
        "#files", files or {"name": "boxes.png", "mimeType": "", "buffer": encode_image(BOXES_IMAGE)}
    )
    wait_until_idle(page)


def download_result(page, name="Download"):
    with page.expect_download() as download_info:
        get_button(page, name).press("Enter")
    return download_info.value


def download_opaque_boxes(page):
    return find_opaque_boxes(decode_image(download_result(page).path().read_bytes())[..., 3])


def to_page_position(page, x, y):
    """Convert a pixel of BOXES_IMAGE to page coordinates."""
    image_box = page.locator(".after").bounding_box()
    return image_box["x"] + x * image_box["width"] / 400, image_box["y"] + y * image_box["height"] / 300


def get_pixel_color(page, x, y):
    clip = dict(zip(("x", "y", "width", "height"), (*to_page_position(page, x, y), 1, 1), strict=True))
    return tuple(decode_image(page.screenshot(clip=clip))[0, 0, :3].tolist())


def drag_mouse(page, start, end, button="left"):
    page.mouse.move(*to_page_position(page, *start))
    end_position = to_page_position(page, *end)
    page.mouse.down(button=button)
    page.mouse.move(*end_position, steps=3)
    page.mouse.up(button=button)


def read_displayed_file(page, selector=".cutout"):
    """Return the bytes of the image that the page shows."""
    wait_until_idle(page)
    with page.expect_download() as download_info:
        page.locator(selector).evaluate(
            "({ src }) => Object.assign(document.createElement('a'), { href: src, download: 'a' }).click()"
        )
    return download_info.value.path().read_bytes()


def read_zip_names(download):
    with zipfile.ZipFile(download.path()) as archive:
        return archive.namelist()
