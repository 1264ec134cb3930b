import contextlib
import gc
import http.client
import io
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import tifffile
from helpers import COMMAND
from PIL import Image
from small_models import stored

import onchip
from onchip.runtime.classes import ImageClass

for library in ("fastapi", "uvicorn", "python_multipart"):
    pytest.importorskip(library, reason="needs the serve extra")

from onchip.runtime.serving import app, batcher, limits  # noqa: E402

FORM = {"Content-Type": "multipart/form-data; boundary=x"}


def png(pixels):
    Image.fromarray(np.uint8(pixels)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


CAT, DOG, FOX = map(png, 255 * np.eye(3)[:, None])


def form(*files):
    part = b'--x\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n%s\r\n'
    return b"".join(part % (name.encode(), content) for name, content in files) + b"--x--\r\n"


def connect(server):
    return contextlib.closing(
        http.client.HTTPConnection(urlsplit(server["url"]).netloc, timeout=20)
    )


def call(server, path="/predict", body=None, headers=None):
    with connect(server) as link:
        link.request("GET" if body is None else "POST", path, body, headers or {})
        response = link.getresponse()
        return response.status, json.loads(response.read())


def begin_upload(link, content):
    link.putrequest("POST", "/predict")
    link.putheader("Content-Length", len(content))
    link.endheaders(content[:10])


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def server(brightest):
    with onchip.serve(brightest, port=0, device="cpu", allow_host="Photos.example") as server:
        yield server
        assert call(server, body=CAT)[0] == 200, "the server did not survive the tests"


def test_a_body_gets_the_answer_of_load(server, brightest):
    expected = onchip.load(brightest, device="cpu").predict(DOG, top=2)
    assert call(server, "/predict?top=2", DOG) == (200, {"predictions": expected})
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    assert call(server, body=DOG, headers=as_curl_sends_it)[1]["predictions"][0]["label"] == "dog"
    assert server["url"].startswith("http://127.0.0.1:")


def test_files_keep_their_order_and_names(server):
    found = call(server, body=form(("猫.png", FOX), ("b", CAT)), headers=FORM)[1]["predictions"]
    assert [(p["path"], p["label"]) for p in found] == [("猫.png", "fox"), ("b", "cat")]


def test_health_and_the_openapi_description(server):
    health, description = call(server, "/health")[1], call(server, "/openapi.json")[1]
    assert (health["status"], health["model"]) == ("ok", "animals.safetensors")
    assert (health["classes"], health["input"]) == (["cat", "dog", "fox"], [1, 3, 1])
    assert (
        "multipart/form-data" in description["paths"]["/predict"]["post"]["requestBody"]["content"]
    )
    described = description["components"]["schemas"]["Prediction"]["properties"]
    assert set(call(server, body=CAT)[1]["predictions"][0]) - set(described) == {"truth", "correct"}


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/predict", b"", {}, 400, "it is empty"),
        ("/predict", CAT[:45], {}, 400, "cut short"),
        ("/predict", json.dumps({"path": __file__}), {}, 400, "not an image"),
        ("/predict", form(("a", CAT), ("b.png", b"x")), FORM, 400, "b.png"),
        ("/predict", form(("a", CAT), ("b", DOG))[:-12], FORM, 400, "cut short"),
        ("/predict", form(), FORM, 400, "no files"),
        ("/predict", form(*[("a", CAT)] * 65), FORM, 400, "64"),
        ("/predict", CAT, FORM, 400, "multipart data"),
        ("/predict", CAT, {"Content-Type": "multipart/form-data"}, 400, "boundary"),
        ("/predict", b"", {"Content-Length": "32000001"}, 413, "32 MB"),
        ("/predict", b"P5 9000 9000 255 ", {}, 413, "64,000,000 pixels"),
        ("/predict?top=0", CAT, {}, 422, "top"),
        ("/predict", None, {}, 405, "Not Allowed"),
        ("/docs", None, {}, 404, "Not Found"),
        ("/health", None, {"Host": "other.example"}, 400, "other.example"),
        ("/health", None, {"Host": "localhost.other.example:80"}, 400, "host name"),
        ("/health", None, {"Host": "192.0.2.1"}, 400, "host name"),
        ("/predict", CAT, {"Origin": "https://other.example"}, 403, "other.example"),
        ("/predict", CAT, {"Origin": "null"}, 403, "pages of"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_request_is_told_why(server, path, body, headers, status, cause):
    found, answer = call(server, path, body, headers)
    assert (found, cause in answer["error"]["cause"]) == (status, True), answer


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:1", "[::1]:80", "photos.example:443"])
def test_its_own_names_are_answered(server, host):
    assert call(server, body=CAT, headers={"Host": host, "Origin": f"http://{host}"})[0] == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_too_much_before_reading_still_gets_413(server, monkeypatch, chunked):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    body = bytes(8_000_000)
    assert call(server, body=[body] if chunked else body, headers={"Connection": "close"})[0] == 413


def test_slow_clients_get_408_and_hold_up_nobody(server, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.3)
    with connect(server) as stalled, connect(server) as trickling, connect(server) as headless:
        begin_upload(stalled, CAT)
        begin_upload(trickling, bytes(1000))
        headless.send(b"POST /predict HTTP/1.1\r\nHo")
        assert call(server, body=CAT)[0] == 200
        for _ in range(4):
            time.sleep(0.05)
            trickling.send(b"0")
        assert [link.getresponse().status for link in (stalled, trickling)] == [408, 408]
        assert headless.sock.recv(100).startswith(b"HTTP/1.1 408")


def test_waiting_requests_share_a_batch_and_too_many_get_503(server, monkeypatch):
    release, run = threading.Event(), batcher.Batcher._run
    monkeypatch.setattr(batcher.Batcher, "_run", lambda *a: release.wait(20) and run(*a))
    monkeypatch.setattr(app, "MAX_WAITING_IMAGES", 9)
    before = call(server, "/health")[1]
    with ThreadPoolExecutor(9) as pool:
        answers = pool.map(lambda image: call(server, body=image), [CAT, DOG, FOX] * 3)
        wait_for(lambda: call(server, "/health")[1]["waiting"] == 9)
        assert call(server, body=CAT)[0] == 503
        release.set()
        assert [a["predictions"][0]["label"] for _, a in answers] == ["cat", "dog", "fox"] * 3
    after = call(server, "/health")[1]
    assert after["images"] - before["images"] == 9 > after["batches"] - before["batches"]


def test_a_small_file_that_takes_much_memory_to_decode_gets_413(server):
    tifffile.imwrite(file := io.BytesIO(), np.zeros((8, 8, 3), np.float32), photometric="rgb")
    with tifffile.TiffFile(io.BytesIO(file.getvalue())) as parsed:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.seek(parsed.pages[0].tags[tag].valueoffset)
            file.write((8000).to_bytes(2, "little"))
    status, answer = call(server, body=file.getvalue())
    assert (status, "decoding it takes more" in answer["error"]["cause"]) == (413, True)


def test_a_damaged_file_is_freed_without_a_garbage_collection(server):
    content = png(np.random.default_rng(0).integers(0, 256, (97, 89)))[:-3000]
    gc.disable()
    try:
        assert [call(server, body=content)[0] for _ in range(3)] == [400] * 3
        images = (o for o in gc.get_objects() if issubclass(type(o), Image.Image))
        assert sum(getattr(image, "_size", None) == (89, 97) for image in images) <= 1
    finally:
        gc.enable()


def test_uploads_in_progress_have_a_limit_together(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", len(CAT) + 5)
    with connect(server) as abandoned:
        begin_upload(abandoned, CAT)
        wait_for(lambda: call(server, body=CAT)[0] == 503)
    wait_for(lambda: call(server, body=CAT)[0] == 200)


def test_an_unusable_address_is_refused_before_the_model_is_read(server):
    with pytest.raises(onchip.InputError, match="another --port"):
        onchip.serve("absent", port=urlsplit(server["url"]).port)
    with pytest.raises(onchip.InputError, match="not a host name"):
        onchip.serve("absent", port=0, allow_host="https://photos.example")


def test_listening_beyond_loopback_is_warned_of(brightest, monkeypatch, capsys):
    class Everywhere(socket.socket):
        """Listens on loopback, and reports the address of all networks."""

        def getsockname(self):
            return "0.0.0.0", super().getsockname()[1]

    def bind(host, port):
        return Everywhere(fileno=socket.create_server(("127.0.0.1", 0)).detach())

    monkeypatch.setattr("onchip.runtime.serving.address.bind", bind)
    with onchip.serve(brightest, host="0.0.0.0", device="cpu") as server:
        assert "without a password" in capsys.readouterr().err
        hosts = ("192.0.2.1:8000", socket.gethostname(), "other.example")
        assert [call(server, "/health", None, {"Host": h})[0] for h in hosts] == [200, 200, 400]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_the_command_prints_its_url_and_finishes_a_request_after_sigterm(brightest):
    words = [*COMMAND, "serve", str(brightest), "--port", "0", "--device", "cpu", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            text = ""
            while not text.endswith("\n}\n"):
                text += process.stdout.readline() or pytest.fail("it ended")
            with connect(server := json.loads(text)) as link:
                begin_upload(link, FOX)
                assert call(server, "/health")[0] == 200
                process.send_signal(signal.SIGTERM)
                time.sleep(0.5)
                link.send(FOX[10:])
                assert json.load(link.getresponse())["predictions"][0]["label"] == "fox"
            assert process.wait(20) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    camera = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=camera)
        yield browser
        browser.close()


def as_file(name, content):
    return {"name": name, "mimeType": "image/png", "buffer": content}


@pytest.mark.slow
def test_the_page_on_a_phone_with_files_a_drop_and_the_camera(browser, model_file, no_foxes):
    odd = "<img src=x onerror=alert(1)>" + "W" * 60
    with onchip.serve(model_file([odd, "dog", "fox"], no_foxes), port=0, device="cpu") as server:
        page, urls, errors = browser.new_page(viewport={"width": 360, "height": 700}), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(server["url"])
        files = [as_file(f"{odd}.png", CAT), as_file("f.png", FOX), as_file("x.png", b"x")]
        page.set_input_files("#files", files)
        page.evaluate(
            """bytes => {
                const dataTransfer = new DataTransfer();
                dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
                document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
            }""",
            list(DOG),
        )
        page.locator("#results :is(h2, .bad)").nth(3).wait_for()
        assert page.locator("#results h2").all_inner_texts() == ["dog", odd, "Unknown"]
        assert "Best guess: fox" in page.inner_text("#results .unknown")
        assert "not an image" in page.inner_text("#results .bad")
        page.click("#camera")
        assert page.inner_text("#live h2") in (odd, "dog", "Unknown")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.click("#camera")
        assert (page.is_visible("#live"), page.locator("img").count(), errors) == (False, 0, [])
        assert all(url.startswith(server["url"]) for url in urls)
        page.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "shown"),
    [
        ({"task": "multi", "thresholds": (0.6, 0.6, 0.4)}, "cat, fox"),
        ({"names": "age", "task": "number", "value_mean": 10.0}, "12.08"),
    ],
)
def test_the_page_shows_several_labels_or_a_number(browser, model_file, card, shown):
    with onchip.serve(model_file(**card), port=0, device="cpu") as server:
        page = browser.new_page(locale="en-GB")
        page.goto(server["url"])
        page.set_input_files("#files", as_file("a.png", CAT))
        assert page.inner_text("#results h2") == shown
        page.close()


@pytest.mark.slow
def test_the_page_says_when_the_server_stalls_or_the_camera_stops(browser, brightest):
    with onchip.serve(brightest, port=0, device="cpu") as server:
        page = browser.new_page()
        page.goto(server["url"])
        page.click("#camera")
        page.locator("#live h2").wait_for()
        held = []
        page.route("**/predict*", lambda route: held.append(route))
        page.get_by_text("Waiting for the server").wait_for()
        assert not page.locator("#live h2").count()
        page.evaluate("document.querySelector('video').srcObject.getTracks()[0].stop()")
        held[0].continue_()
        page.get_by_text("The camera stopped").wait_for()
        assert not page.is_visible("#live")
        page.close()


@pytest.mark.slow
def test_the_page_takes_a_folder_shows_every_label_and_follows_a_restart(
    browser, brightest, folders, tmp_path
):
    names = tuple(map(ImageClass.of, "abcde"))
    several = stored(tmp_path, "multi", classes=names, thresholds=(0.0,) * 5)
    page = browser.new_page(viewport={"width": 360, "height": 400})
    with onchip.serve(brightest, port=0, device="cpu") as server:
        page.goto(server["url"])
        page.click("#model")  # A drop reaches only a page that has been drawn.
        data = {"items": [], "files": [str(folders(cat="c", dog="d"))], "dragOperationsMask": 1}
        session = page.context.new_cdp_session(page)
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": kind, "x": 99, "y": 99, "data": data})
        page.locator("#results h2").nth(1).wait_for()
        assert sorted(page.locator("#results h2").all_inner_texts()) == ["cat", "dog"]
    with onchip.serve(several, port=urlsplit(server["url"]).port, device="cpu"):
        page.set_input_files("#files", as_file("a.png", CAT))
        newest = page.locator("#results article").first
        newest.locator("h2").wait_for()
        assert (page.inner_text("h1"), newest.locator(".bar").count()) == (several.name, 5)
        assert page.locator(".earlier").count() == 2
        assert 0 <= newest.locator("h2").bounding_box()["y"] < 380
    page.close()
