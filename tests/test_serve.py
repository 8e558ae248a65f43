"""`wigseg serve`, through real HTTP on the loopback interface."""

import gc
import json
import re
import socket
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.serving import make_uploads
from tests.helpers import make_scene, run_cli
from tests.selection_helpers import draw_rectangles
from tests.serve_helpers import (
    BLUE,
    BOXES_IMAGE,
    GREEN,
    RED,
    TOKEN,
    RedPredictor,
    decode_image,
    encode_image,
    find_opaque_boxes,
    run_server,
)
from wigseg import Predictor, WigsegError
from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.selection import extra
from wigseg.serve import server
from wigseg.serve.access import build_access_policy
from wigseg.serve.fields import RemoveFields
from wigseg.serve.image_session import ImageSession

IMAGE, MASK = make_scene(seed=77)
JPEG, BOXES_PNG = encode_image(IMAGE, "jpeg"), encode_image(BOXES_IMAGE)


@pytest.fixture(scope="module")
def predictor(trained_work_dir):
    return Predictor(trained_work_dir / "best.pth")


@pytest.fixture(scope="module")
def url(predictor):
    with run_server(predictor, megabytes=10, megapixels=20) as url:
        yield url


@pytest.fixture(scope="module")
def boxes_url():
    with run_server(RedPredictor()) as url:
        yield url


def post_remove(url, content=JPEG, files=(), **options):
    return requests.post(f"{url}/api/remove", files={"file": content, **dict(files)}, timeout=20, **options)


def cache_image(url, content=BOXES_PNG):
    return f"{url}/api/photos/" + requests.post(f"{url}/api/photos", files={"file": content}).json()["id"]


def begin_upload(url, length):
    """Send the headers without the body."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=10)
    connection.request("POST", "/api/remove", headers={"Content-Length": str(length)})
    return closing(connection)


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("fields", "files"),
    [
        ({"format": "cutout"}, {}),
        ({"format": "alpha", "crop": "5%", "type": "tiff"}, {}),
        ({"background": "blur", "type": "jpeg", "quality": "60"}, {}),
        ({"type": "webp"}, {"background": encode_image(make_scene(seed=3)[0])}),
        ({"format": "mask"}, {"mask": encode_image(MASK[::4, ::4])}),
    ],
    ids=["cutout", "crop", "blur", "image", "mask"],
)
def test_remove_output_equals_predict_command(url, trained_work_dir, tmp_path, monkeypatch, fields, files):
    monkeypatch.chdir(tmp_path)
    for name, content in (files | {"image": JPEG}).items():
        (tmp_path / f"{name}.png").write_bytes(content)
    flags = [
        f"--{name}={value}" for name, value in (fields | {name: f"{name}.png" for name in files}).items()
    ]
    flags += ["--checkpoint", trained_work_dir / "best.pth"]
    assert run_cli("predict", "image.png", "-o", "out", *flags) == 0
    response = post_remove(url, data=fields, files=files)
    assert response.headers["Content-Type"] == f"image/{fields.get('type', 'png')}"
    assert np.array_equal(
        decode_image(response.content), decode_image(next(tmp_path.glob("out/*")).read_bytes())
    )


def test_remove_rembg_fields_give_expected_output(url, predictor):
    form = {"model": "u2net", "a": "true", "af": 240, "ab": 10, "ae": 10, "om": False, "ppm": False}
    form |= {"dc": "false", "vm": "false", "mode": "a client's own field"}
    mask, cutout = predictor(JPEG), np.array(predictor.cutout(JPEG))
    ignored_fields = {"bgc": "0,0,0,0", "extras": '{"putalpha": true, "model_path": "x.onnx"}'}
    assert np.array_equal(decode_image(post_remove(url, data=form, params=ignored_fields).content), cutout)
    mask_response = post_remove(url, data=form | {"om": True}, params={"bgc": "255,0,0,255"})
    assert np.array_equal(decode_image(mask_response.content), mask)
    assert np.array_equal(
        decode_image(post_remove(url, data={"om": 1, "ppm": 1}).content), 255 * (mask > 128)
    )
    for location in ("params", "data"):
        on_color = decode_image(post_remove(url, **{location: {"bgc": "10, 200, 30, 255"}}).content)
        assert np.array_equal(on_color, predictor.cutout(JPEG, (10, 200, 30)))
    tinted = decode_image(post_remove(url, params={"bgc": "10,200,30,99"}).content)
    assert {tuple(pixel) for pixel in tinted[cutout[..., 3] == 0]} == {(10, 200, 30, 99)}


def make_point(point, label):
    return {"type": "point", "data": point, "label": label}


def make_rectangle(box):
    return {"type": "rectangle", "data": box}


def make_corrections(*corrections):
    items = [dict(zip(("tool", "points", "radius"), values, strict=False)) for values in corrections]
    return {"corrections": json.dumps(items)}


def make_sam_fields(*items):
    return {"model": "sam", "extras": json.dumps({"sam_prompt": items})}


@pytest.mark.parametrize(
    ("fields", "expected_boxes"),
    [
        ({}, {"red"}),
        ({"box": "300,120,380,260"}, {"green"}),
        ({"point": ["230,100", "340,200"]}, {"blue", "green"}),
        ({"point": "230,100", "add": "true"}, {"red", "blue"}),
        ({"phrase": "blue box", "add": "true"}, {"blue"}),
        ({"phrase": "cat", "point": "230,100", "add": "true"}, {"blue"}),
        (
            make_corrections(("add", (230, 100)), ("add", (340, 200)), ("remove", (230, 100))),
            {"red", "green"},
        ),
        (make_corrections(("add", (230, 100)), ("keep", (230, 100))), {"blue"}),
        ({"box": "300,120,380,260"} | make_corrections(("restore", (230, 110), 90)), {"blue", "green"}),
        (make_sam_fields({"type": "rectangle", "data": GREEN}), {"green"}),
        (make_sam_fields({"type": "point", "data": [230, 100], "label": 1}), {"blue"}),
        (make_sam_fields({"type": "point", "data": [230, 100], "label": 0}), {"red"}),
        (make_sam_fields(*map(make_rectangle, (BLUE, GREEN))), {"blue", "green"}),
        (
            make_sam_fields(*map(make_rectangle, (RED, BLUE, GREEN)), make_point((340, 200), 1)),
            {"red", "blue", "green"},
        ),
        (make_sam_fields(make_point(GREEN[:2], 2), make_point(GREEN[2:], 3)), {"green"}),
        (make_sam_fields(make_point((230, 100), 1), make_point((0, 0), -1)), {"blue"}),
    ],
)
def test_prompt_selects_object_of_uploaded_or_cached_image(boxes_url, fields, expected_boxes):
    session_url = cache_image(boxes_url)
    preview = requests.post(f"{session_url}/preview", fields)
    fields = fields | {"format": "mask"}
    responses = [preview, requests.post(f"{session_url}/result", fields)]
    for response in (post_remove(boxes_url, BOXES_PNG, data=fields), *responses):
        assert find_opaque_boxes(decode_image(response.content)) == expected_boxes
        assert "Wigseg-Note" not in response.headers


def test_result_add_on_one_of_two_matches_keeps_both(boxes_url):
    image = encode_image(draw_rectangles((300, 400), ("blue", BLUE), ("blue", GREEN)))
    for fields in ({"point": "230,100", "add": True}, make_corrections(("add", (230, 100)))):
        response = post_remove(boxes_url, image, data={"phrase": "blue box", "om": True, **fields})
        assert find_opaque_boxes(decode_image(response.content)) == {"blue", "green"}


def test_result_cached_corrections_equal_fresh_ones_and_undo_runs_no_network():
    steps = [("add", (230, 100)), ("erase", (100, 100), 20), ("add", (340, 200))]
    with run_server(predictor := RedPredictor()) as url:
        session_url = cache_image(url)
        for corrections, is_cached in ((steps, False), (steps[:1], True), (steps, True), (steps[::2], False)):
            fields = make_corrections(*corrections) | {"om": True}
            predictor.calls.clear()
            content = requests.post(f"{session_url}/result", fields).content
            assert bool(predictor.calls) != is_cached
            assert content == post_remove(url, BOXES_PNG, data=fields).content


def test_result_model_field_loads_included_model_once(boxes_url):
    class InvertedPredictor(RedPredictor):
        def __call__(self, image, context=None):
            return ~super().__call__(image)

    loaded_names = []
    with run_server(
        RedPredictor(), None, lambda name: loaded_names.append(name) or InvertedPredictor()
    ) as url:
        assert requests.get(f"{url}/api/health").json()["models"] == list(INCLUDED_MODELS)
        session_url = cache_image(url)
        for model, expected in (("lite", {"blue", "green"}), ("", {"red"}), ("lite", {"blue", "green"})):
            fields = {"model": model, "om": True}
            for response in (
                requests.post(f"{session_url}/result", fields),
                post_remove(url, BOXES_PNG, data=fields),
            ):
                assert find_opaque_boxes(decode_image(response.content)) == expected
                assert "Wigseg-Note" not in response.headers
    assert loaded_names == ["lite"]
    assert "cannot run model='lite'" in post_remove(boxes_url, data={"model": "lite"}).json()["detail"]


def test_remove_sam_without_prompt_selects_center_object(boxes_url):
    image = draw_rectangles((300, 400), ("red", (10, 10, 100, 100)), ("blue", (150, 100, 250, 200)))
    mask = decode_image(
        post_remove(boxes_url, encode_image(image), data={"model": "sam", "om": True}).content
    )
    assert (mask[150, 200], mask[50, 50]) == (255, 0)


@pytest.mark.parametrize(("form_value", "expected"), [("0,0,255", (0, 0, 255)), ("", (0, 255, 0))])
def test_remove_form_takes_precedence_over_query(boxes_url, form_value, expected):
    response = post_remove(boxes_url, BOXES_PNG, data={"bgc": form_value}, params={"bgc": "0,255,0"})
    assert tuple(decode_image(response.content)[0, 0]) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "u2net", "a": True, "af": ""}, "model, a"),
        (
            {"extras": json.dumps({"sam_prompt": [make_rectangle(GREEN)], "cc": 1})},
            "extras.sam_prompt, extras.cc",
        ),
        ({"om": True, "bgc": "1,2,3"}, "bgc"),
        ({"ppm": True, "größe": 1}, "ppm, größe"),
    ],
)
def test_remove_ignored_fields_are_named_in_note(boxes_url, fields, expected):
    response = post_remove(boxes_url, BOXES_PNG, data=fields)
    assert unquote(response.headers["Wigseg-Note"]) == f"ignored fields: {expected}"


def test_remove_empty_mask_reports_cause_in_note(boxes_url):
    response = post_remove(boxes_url, BOXES_PNG, data={"phrase": "gelbe Tür 門"})
    assert "nothing matches 'gelbe Tür 門'" in unquote(response.headers["Wigseg-Note"])
    response = post_remove(boxes_url, encode_image(BOXES_IMAGE * 0))
    assert response.headers["Wigseg-Note"] == "no object was found"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "jpeg"}, "format must be one of"),
        ({"type": "jpeg"}, "needs a background"),
        ({"om": "maybe"}, "om: .* boolean"),
        ({"om": "true", "format": "cutout"}, "conflicts with"),
        ({"bgc": "1,2"}, "background must be a color"),
        ({"bgc": "1,2,3", "background": "red"}, "not both"),
        ({"box": "1,2,x,4"}, "box: .* number"),
        ({"point": "5,5000"}, "outside the image"),
        ({"points": "5,5"}, "Did you mean point"),
        ({"backgrund": "white"}, "Did you mean background"),
        ({"crop": ["5", "6"]}, "two different values"),
        ({"exclude": ["5,5"] * 201}, "200 points at most"),
        ({"point": "0.5,0.5"}, "fractions"),
        (make_sam_fields(make_point((5, 5), 2)), "opposite corner"),
        (make_sam_fields(make_point((5, 5), 4)), "from -1 to 3"),
        (make_sam_fields(*[make_rectangle((1, 1, 9, 9))] * 21), "20 boxes at most"),
        (make_corrections(("add", (5, 5000))), "outside the image"),
        (make_corrections(("erase", (5, 5))), "radius must be"),
        (make_corrections(*[("add", (5, 5))] * 501), "500 corrections at most"),
        ({"corrections": '[{"tool": "add"}]'}, "corrections: "),
        ({"extras": "{"}, "extras: Invalid JSON"),
    ],
)
def test_remove_invalid_field_is_named_in_error(url, fields, message):
    response = post_remove(url, data=fields)
    assert response.status_code == 400 and re.search(message, response.json()["detail"])


@given(
    st.dictionaries(st.sampled_from(sorted(RemoveFields.model_fields)), st.text("019,.%-[n é\n"), max_size=2)
)
def test_remove_arbitrary_field_text_causes_no_server_error(boxes_url, fields):
    assert post_remove(boxes_url, encode_image(BOXES_IMAGE[::5, ::5]), data=fields).status_code in (200, 400)


def test_remove_non_form_body_returns_400(url):
    for content_type in ("image/jpeg", "multipart/form-data", "multipart/form-data; boundary=x"):
        response = requests.post(f"{url}/api/remove", JPEG, headers={"Content-Type": content_type})
        assert response.status_code == 400 and "form" in response.json()["detail"]


def test_remove_url_or_path_is_never_opened(url, tmp_path):
    (path := tmp_path / "image.png").write_bytes(encode_image(MASK))
    with socket.create_server(("127.0.0.1", 0)) as mock_server:
        for location in (str(path), f"{server.get_base_url(mock_server)}/image.png"):
            assert requests.get(f"{url}/api/remove", {"url": location}).status_code == 405
            for field in ("url", "file"):
                assert requests.post(f"{url}/api/remove", {field: location}).status_code == 400
            for field in ("background", "mask"):
                assert post_remove(url, data={field: location}).status_code == 400
            assert post_remove(url, (location, b"")).status_code == 400
        mock_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock_server.accept()


def test_remove_large_upload_is_not_spooled_to_disk(boxes_url, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    content = encode_image(np.tile(BOXES_IMAGE, (3, 3, 1)), "bmp")
    assert len(content) > 3e6 and decode_image(post_remove(boxes_url, content).content).shape == (
        900,
        1200,
        4,
    )


def test_remove_concurrent_clients_get_matching_responses(url, predictor):
    images = [encode_image(make_scene(seed=seed)[0], "jpeg") for seed in range(4)]
    uploads, expected = make_uploads(images, 40), [predictor.cutout(image) for image in images]
    with ThreadPoolExecutor(8) as pool:
        responses = list(
            pool.map(lambda upload: post_remove(url, upload.content, data=upload.fields), uploads)
        )
    assert [response.status_code for response in responses] == [upload.status for upload in uploads]
    for upload, response in zip(uploads, responses, strict=True):
        assert upload.image_index is None or np.array_equal(
            decode_image(response.content), expected[upload.image_index]
        )


def test_remove_oversized_body_returns_413(url):
    with begin_upload(url, 10**7 + 1) as connection:
        assert connection.getresponse().status == 413
    chunked = requests.post(f"{url}/api/remove", (bytes(10**6) for _ in range(11)))
    assert chunked.status_code == 413 and "10 MB" in chunked.json()["detail"]
    with pytest.raises(HTTPError, match="413"):  # urllib sends 'Connection: close' and keeps uploading.
        urllib.request.urlopen(f"{url}/api/remove", bytes(3 * 10**7))


def test_remove_full_queue_returns_503_and_recovers():
    predictor, large_image = RedPredictor(), encode_image(np.zeros((1001, 1000), np.uint8))
    with run_server(predictor, queue=5, megapixels=1) as url, ThreadPoolExecutor(6) as pool:
        predictor.unblocked.clear()
        futures = [pool.submit(post_remove, url) for _ in range(4)]
        for files in ({"file": large_image}, {"background": large_image}, {"mask": large_image}):
            assert "limit of 1 megapixels" in post_remove(url, files=files).json()["detail"]
        futures += [pool.submit(post_remove, url) for _ in range(2)]
        wait_until(lambda: any(request.done() for request in futures))
        assert requests.get(f"{url}/api/health").json()["limits"]["queue"] == 5
        predictor.unblocked.set()
        *served, rejected = sorted(
            (request.result() for request in futures), key=lambda response: response.status_code
        )
        assert [response.status_code for response in served] == [200] * 5
        assert rejected.status_code == 503 and rejected.headers["Retry-After"] and post_remove(url).ok


def test_remove_stalled_or_aborted_upload_releases_queue_slot():
    with run_server(RedPredictor(), queue=1, silence_seconds=0.2) as url:
        with begin_upload(url, 100) as connection:
            assert connection.getresponse().status == 408
        with begin_upload(url, 100):
            pass
        wait_until(lambda: post_remove(url).ok)


def test_remove_out_of_memory_fails_only_that_request(monkeypatch):
    with run_server(RedPredictor()) as url:
        with monkeypatch.context() as patch:
            patch.setattr(RedPredictor, "__call__", lambda *_: np.empty(2**60, np.uint8))
            assert "out of memory" in post_remove(url).json()["detail"]
        assert post_remove(url).ok


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_middleware_foreign_host_or_origin_returns_403(url, headers, status):
    for response in (post_remove(url, headers=headers), requests.get(url, headers=headers)):
        assert response.status_code == status and "Access-Control-Allow-Origin" not in response.headers


def test_build_access_policy_reachable_server_gets_token():
    assert build_access_policy("localhost", "127.0.0.1").token is None
    assert build_access_policy("::1", "::1", "").token is None
    reachable = [build_access_policy(address, address, "") for address in ("0.0.0.0", "::", "192.0.2.1")]
    reachable.append(build_access_policy("localhost", "127.0.0.1", allowed_hosts=["photos.example"]))
    assert len({access.token for access in reachable if len(access.token) >= 32}) == 4
    assert all(
        access.allows_host("192.0.2.1:7000") and not access.allows_host("x.example") for access in reachable
    )
    for invalid in (
        {"token": "short"},
        {"allowed_hosts": ["*"]},
        {"allowed_origins": ["*"]},
        {"allowed_origins": ["shop.example"]},
    ):
        with pytest.raises(WigsegError):
            build_access_policy("localhost", "127.0.0.1", **invalid)


def test_middleware_requires_token_and_allows_listed_origins():
    access = build_access_policy(
        "localhost", "127.0.0.1", TOKEN, ["Photos.example"], ["https://shop.example/"]
    )
    with run_server(RedPredictor(), access) as url:
        for path, methods in requests.get(f"{url}/openapi.json").json()["paths"].items():
            for method in methods:
                assert requests.request(method, url + path).status_code == (200 if "health" in path else 401)
        for invalid in ("Bearer", f"Bearer {TOKEN}x", "Bearer é", "Basic é", f"Basic {TOKEN}"):
            assert post_remove(url, headers={"Authorization": invalid}).status_code == 401
        assert post_remove(url.replace("//", f"//:{TOKEN}@")).ok
        site_headers = {"Origin": "https://shop.example", "Host": "photos.example"}
        preflight_headers = site_headers | {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        for response in (
            requests.options(f"{url}/api/remove", headers=preflight_headers),
            post_remove(url, headers=site_headers | {"Authorization": f"Bearer {TOKEN}"}),
        ):
            assert response.ok and response.headers["Access-Control-Allow-Origin"] == site_headers["Origin"]


def test_image_cache_enforces_capacity_and_ttl():
    def count_sessions():
        return sum(
            type(instance) is ImageSession and instance._predictor is predictor
            for instance in gc.get_objects()
        )

    with run_server(predictor := RedPredictor(), held_photos=2) as url:
        first, second = cache_image(url), cache_image(url)
        for background in ("", "white", "blur"):
            assert requests.post(f"{first}/result", {"background": background}).ok
        assert predictor.calls.count("automatic") == 2  # One call is the warm-up.
        third = cache_image(url)
        assert [
            requests.post(f"{session_url}/original").status_code for session_url in (first, second, third)
        ] == [200, 404, 200]
        assert count_sessions() == 2
        assert requests.delete(first).ok and requests.post(f"{first}/result").status_code == 404
    with run_server(predictor := RedPredictor(), held_seconds=0.2) as url:
        session_url = cache_image(url)
        wait_until(lambda: not count_sessions())
        assert requests.post(f"{session_url}/result").status_code == 404


def test_remove_without_select_extra_rejects_only_prompts(trained_work_dir, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    with run_server(Predictor(trained_work_dir / "best.pth")) as url:
        assert requests.post(f"{cache_image(url, JPEG)}/result").content == post_remove(url).content
        assert ".[select]" in post_remove(url, data={"point": "5,5"}).json()["detail"]


def test_openapi_schema_lists_form_fields(url):
    route = requests.get(f"{url}/openapi.json").json()["paths"]["/api/remove"]["post"]
    form = route["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert form["required"] == ["file"] and "$ref" not in json.dumps(form)
    assert {"om", "bgc", "background", "crop", "phrase"} < {*form["properties"]}


@pytest.mark.parametrize("flags", [[], ["--allow-host", "photos.example"]])
def test_serve_command_listens_on_loopback_and_prints_url(trained_work_dir, monkeypatch, capsys, flags):
    servers, create_server = [], server.create_server
    monkeypatch.setattr(server, "create_server", lambda app: servers.append(create_server(app)) or servers[0])
    monkeypatch.delenv("WIGSEG_TOKEN", raising=False)
    arguments = (
        "serve",
        "--port",
        0,
        "--max-queue",
        3,
        "--checkpoint",
        trained_work_dir / "best.pth",
        *flags,
    )
    (thread := threading.Thread(target=run_cli, args=arguments, daemon=True)).start()
    wait_until(lambda: servers and servers[0].started)
    try:
        url, token = re.search(r"(http://127.0.0.1:\d+)/(?:#token=(.+))?", capsys.readouterr().out).groups()
        assert post_remove(url).status_code == (401 if flags else 200)
        assert post_remove(url, headers={"Authorization": f"Bearer {token}"}).ok
        assert requests.get(f"{url}/api/health").json()["limits"]["queue"] == 3
        assert run_cli("serve", "--port", urlsplit(url).port) == 1 and "in use" in capsys.readouterr().err
    finally:
        servers[0].should_exit = True
        thread.join()


def test_serve_command_without_serve_extra_prints_install_command(monkeypatch, capsys):
    monkeypatch.setattr("wigseg.cli.serve.find_spec", lambda name: None)
    assert run_cli("serve") == 1 and ".[serve]" in capsys.readouterr().err
