"""`foveal serve`, as real processes. test_conformance.py compares each task's answers."""

import http.client
import io
import select
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import foveal
from tests import processes
from tests.serving_support import (
    CRASHES,
    FILLS_MEMORY,
    KILLS,
    encoded,
    page_of,
    pixels_of,
    serving,
)
from tests.support import TINY, write_class_folders
from tests.tasks.cases.keypoints import write_points

pytest.importorskip("fastapi")

NAMES = ["<img src=x onerror=alert(1)>", "007", '"Füße" & =1+1']
FORM = "multipart/form-data; boundary=edge"
OPENING = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
CLOSING = b"\r\n--edge--\r\n"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    root = tmp_path_factory.mktemp("classifier")
    data = write_class_folders(root / "photos", dict.fromkeys(NAMES, 25))
    return foveal.train(**TINY, data=data, steps=4, workers=0, out=root / "run").path


@pytest.fixture(scope="module")
def server(classifier):
    flags = ("--max-upload-mb", 1, "--max-megapixels", 1, "--unfamiliar")
    with chdir(classifier.parent), serving(classifier, *flags) as served:
        yield served
        served.process.send_signal(signal.SIGTERM)
        assert processes.ended(served.process).err == "", "a request has made it print"


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    root = tmp_path_factory.mktemp("points")
    data, task = write_points(root / "data", 20), "examples.keypoints:SPEC"
    return foveal.train(**TINY, data=data, task=task, steps=2, workers=0, out=root / "run").path


def rigged(points, *flags):
    return serving(points, "--task", "tests.serving_support:RIGGED", *flags)


def batches():
    """Those after the warm-up."""
    return [[*map(int, line.split())] for line in Path("batches").read_text().splitlines()[1:]]


@contextmanager
def held_up(served, contents):
    """Yields the futures of requests that wait, in order, behind one that occupies the model."""
    before = len(batches())
    Path("hold").touch()
    with ThreadPoolExecutor(len(contents) + 1) as pool:
        try:
            pool.submit(served.post, encoded(30))
            processes.wait_until(lambda: len(batches()) > before)
            futures = []
            for content in contents:
                futures.append(pool.submit(served.post, content))
                served.until_waiting(len(futures))
            yield futures
        finally:
            Path("hold").unlink()


def begin_upload(served, size, sent=b""):
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"), timeout=60)
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Type", FORM)
    connection.putheader("Content-Length", size)
    connection.endheaders(sent)
    return closing(connection)


def refusal(response):
    return response.status_code, response.json()["detail"]


def test_it_listens_on_loopback_and_gives_predicts_labels(server, classifier):
    assert server.url.startswith("http://127.0.0.1:")
    health = server.client.get("/health").json()
    assert health == {"status": "ok", "task": "classification", "waiting": 0}
    model, contents = (
        foveal.load(classifier),
        [encoded(width, 40, "JPEG") for width in range(9, 41)],
    )
    with ThreadPoolExecutor(32) as pool:
        answers = [response.json() for response in pool.map(server.post, contents)]
    for answer, expected in zip(answers, model.predict(contents, top_k=3), strict=True):
        assert answer == {
            "label": expected.label,
            "confidence": pytest.approx(expected.confidence, abs=1e-5),
            "top": [
                {"label": label, "confidence": pytest.approx(p, abs=1e-5)}
                for label, p in expected.top
            ],
            "unfamiliar": expected.unfamiliar,
        }
    assert {each["label"] for each in answers[0]["top"]} == {*NAMES}


def test_the_preview_is_upright_and_small(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(2048, 100, "JPEG", exif=exif)
    preview = server.post(content, preview="true").json()["preview"]
    assert (preview["width"], preview["height"]) == (100, 2048)
    assert pixels_of(preview["image"]).shape == (1024, 50, 3)


def test_names_paths_and_addresses_are_never_opened(server):
    Path("real.png").write_bytes(encoded())
    path = str(Path("real.png").resolve())
    with socket.create_server(("127.0.0.1", 0)) as bait:
        address = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
        svg = f'<svg xmlns="http://www.w3.org/2000/svg"><image href="{address}"/></svg>'
        for named in (path, address):
            response = server.client.post("/predict", files={"file": (None, named)})
            assert (response.status_code, "never a path" in response.text) == (422, True)
            assert server.post(b"", named).status_code == 422
        for name, content in {
            "a.png": path,
            "a.csv": f"image\n{path}\n",
            "a.svg": svg,
            "a.eps": "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\nshowpage\n",
        }.items():
            expected = 422, "The file gets no answer: it is empty or not an image."
            assert refusal(server.post(content.encode(), name)) == expected
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    other = encoded(31)
    assert server.post(other, path).json() == server.post(other, "b.csv").json()
    assert Path(path).read_bytes() == encoded()


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"content": encoded()}, 415, "multipart/form-data"),
        ({"json": {"file": "a.png"}}, 415, "curl -F"),
        ({"files": {"image": encoded()}}, 422, "no field 'image'. This model takes: file, preview"),
        ({"files": {"file": encoded()}, "data": {"text": "a dog"}}, 422, "no field 'text'"),
        ({"files": {"file": encoded()}, "data": {"preview": "maybe"}}, 422, "true or false"),
        ({"files": [("file", encoded())] * 2}, 422, "given twice"),
        ({"files": [("file", b"")] * 50}, 400, "Too many files"),
        ({"files": {"file": encoded()[:200]}}, 422, "truncated"),
        ({"files": {"file": encoded(90, 90, "JPEG")[:2000]}}, 422, "truncated"),
        ({"content": b"nonsense", "headers": {"Content-Type": FORM}}, 400, "cannot be read"),
        ({"content": OPENING + encoded(), "headers": {"Content-Type": FORM}}, 422, "cut short"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"files": {"file": bytes(3_000_000)}}, 413, "limit of 1 MB"),
    ],
)
def test_a_bad_request_is_told_why(server, request_, status, words):
    found, detail = refusal(server.client.post("/predict", **request_))
    assert (found, words in detail) == (status, True), detail
    assert server.post(encoded()).status_code == 200


def test_a_large_upload_is_refused_before_it_has_arrived(server):
    with begin_upload(server, 10**12) as connection:
        assert connection.getresponse().status == 413
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.putrequest("POST", "/predict")
        connection.putheader("Content-Type", FORM)
        connection.putheader("Transfer-Encoding", "chunked")
        chunk = OPENING + bytes(10**6)
        connection.endheaders(b"%x\r\n%b\r\n" % (len(chunk), chunk))  # And no last chunk.
        assert connection.getresponse().status == 413


def test_too_many_pixels_are_refused_in_every_format(server):
    tifffile = pytest.importorskip("tifffile")
    from tests.data.test_dicom import RAMP, dataset_of, saved

    limit = "above the limit of 1,000,000 pixels"
    for kind in ("PNG", "JPEG", "GIF", "WEBP"):
        Image.new("L", (1001, 1000)).save(file := io.BytesIO(), kind)
        assert refusal(server.post(file.getvalue())) == (
            413,
            f"The file gets no answer: it is {limit}.",
        )
    for shape, status in {(9, 9): 200, (1001, 1000): 413, (999, 999, 3): 413}.items():
        kind = {"compression": "zlib", "photometric": "rgb" if shape[2:] else "minisblack"}
        tifffile.imwrite(file := io.BytesIO(), np.zeros(shape), **kind)
        assert server.post(file.getvalue()).status_code == status
    assert server.post(Path(saved(dataset_of(RAMP))).read_bytes()).status_code == 200
    large = Path(saved(dataset_of(RAMP, Rows=1001, Columns=1000))).read_bytes()
    status, detail = refusal(server.post(large))
    assert (status, limit in detail) == (413, True)


def test_unfinished_uploads_share_a_limited_memory_and_give_it_back(server):
    content = encoded(400, 400)
    with ExitStack() as stack:
        begun = (begin_upload(server, 10**6, OPENING + bytes(990_000)) for _ in range(17))
        uploads = {each.sock: each for each in map(stack.enter_context, begun)}
        [answered], *_ = select.select(uploads, [], [], 60)
        assert uploads[answered].getresponse().status == 503
    processes.wait_until(lambda: server.post(content).status_code == 200)


def test_waiting_requests_share_a_batch_and_no_bad_image_fails_another(points):
    model, good = foveal.load(points, task="examples.keypoints:SPEC"), [21, 22, 23, 24]
    with rigged(points, "--batch-size", 5) as served:
        with held_up(served, [*map(encoded, good), encoded()[:200], encoded(25)]) as first:
            assert served.post(b"no image").status_code == 422  # It does not wait its turn.
        assert batches() == [[30], [*good, 0], [25]]
        with held_up(served, [*map(encoded, [21, CRASHES, 22, 23])]) as second:
            pass
        assert served.post(encoded(FILLS_MEMORY)).status_code == 503
        assert served.post(encoded()).status_code == 200
        served.process.send_signal(signal.SIGTERM)
        printed = processes.ended(served.process).err
    assert printed.count("RuntimeError: a secret fault") == printed.count("for each batch") == 1
    responses = [future.result() for future in first + second]
    assert [each.status_code for each in responses] == [*[200] * 4, 422, 200, 200, 500, 200, 200]
    assert "secret" not in responses[7].text
    answers = [each.json() for each in responses if each.is_success]
    expected = model.predict([*map(encoded, [*good, 25, 21, 22, 23])])
    assert answers == [pytest.approx({"x": each.x, "y": each.y}, abs=1e-3) for each in expected]


def test_a_full_queue_refuses_a_client_that_left_is_dropped_and_batches_shrink_to_fit(points):
    with rigged(points, "--max-queue", 4) as served:
        body = OPENING + encoded(29) + CLOSING
        with held_up(served, [*map(encoded, [21, 22, 23])]):
            with begin_upload(served, len(body), body):
                served.until_waiting(4)
                refused = served.post(encoded(28))
                assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            served.until_waiting(3)
        assert batches() == [[30], [21, 22, 23]]

        Path("small").touch()
        for _ in range(2):
            with held_up(served, [*map(encoded, [21, 22, 23, 24])]) as futures:
                pass
            assert all(future.result().is_success for future in futures)
        halves = [[21, 22], [23, 24]]
        assert batches()[2:] == [[30], [21, 22, 23, 24], *halves, [30], *halves]


def is_closed(served):
    try:
        socket.create_connection((served.client.base_url.host, served.client.base_url.port)).close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_after_the_requests_that_it_has(points, number):
    with rigged(points) as served:
        with held_up(served, [encoded()]) as [waiting]:
            served.process.send_signal(number)
            processes.wait_until(lambda: is_closed(served))
        assert waiting.result().status_code == 200
        assert processes.ended(served.process) == (128 + number, "", "")


def test_a_second_ctrl_c_does_not_wait_for_the_model(points):
    with rigged(points) as served, held_up(served, []):
        served.process.send_signal(signal.SIGINT)
        processes.wait_until(lambda: is_closed(served))
        served.process.send_signal(signal.SIGINT)
        assert processes.ended(served.process) == (130, "", "")


def test_a_model_that_stops_working_ends_the_server(points):
    with rigged(points) as served:
        assert served.post(encoded(KILLS)).status_code == 500
        done = processes.ended(served.process)
    assert (done.status, "error: The server has stopped working" in done.err) == (1, True)


def test_a_stalled_upload_times_out_and_so_does_stopping(points):
    # The task's module is the test's way into the server's process.
    Path("hasty.py").write_text(
        "from foveal.inference.serving import server, uploads\n"
        "from tests.serving_support import RIGGED\n"
        "server._GRACE_SECONDS, uploads._STALL_SECONDS = 0.1, 2\n"
    )
    with serving(points, "--task", "hasty:RIGGED") as served:
        with begin_upload(served, 999, OPENING) as stalled:
            assert stalled.getresponse().status == 408
        with held_up(served, [encoded()]) as [waiting]:
            served.process.send_signal(signal.SIGTERM)
            assert refusal(waiting.result()) == (503, "The server is stopping.")
        done = processes.ended(served.process)
    assert (done.status, "Traceback" in done.err) == (143, False)


@pytest.mark.slow
def test_it_serves_from_a_pretend_gpu(classifier):
    launcher = [sys.executable, "-m", "tests.pretend_gpu", "-m", "foveal"]
    with serving(classifier, "--device", "cuda", "--unfamiliar", launcher=launcher) as served:
        answer = served.post(encoded(), preview="true").json()
    [expected] = foveal.load(classifier).predict(encoded())
    assert answer["confidence"] == pytest.approx(expected.confidence, abs=1e-5)


def test_what_cannot_be_served_is_refused_at_the_start(cli, classifier, points, monkeypatch):
    def error_of(*arguments):
        done = cli("serve", *arguments)
        assert done.status == 2
        return done.err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in error_of(classifier, "--port", port)
    assert "does not exist" in error_of("runs/absent", "--port", 0)
    own = (points, "--task", "examples.keypoints:SPEC", "--port", 0)
    assert "top_k has no effect" in error_of(*own, "--top-k", 2)
    assert "cannot tell unfamiliar" in error_of(classifier / "last", "--port", 0, "--unfamiliar")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install -U uvicorn" in error_of(classifier)


DROP = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `<b>${kind}.png`));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, {dataTransfer: data, bubbles: true})
        : new ClipboardEvent(kind, {clipboardData: data, bubbles: true}));
}"""


@pytest.mark.slow
def test_in_a_browser_an_image_is_dropped_or_pasted_and_labels_stay_text(browser, server):
    with page_of(browser, server.url, viewport={"width": 360, "height": 700}) as page:
        # No browser shows a TIFF.
        for kind, content in {"drop": encoded(), "paste": encoded(31, kind="TIFF")}.items():
            page.evaluate(DROP, [kind, [*content]])
            page.get_by_text(f"<b>{kind}.png", exact=True).wait_for()
            answer = server.post(content).json()
            assert page.inner_text("h2") == f"{answer['label']} · {answer['confidence']:.1%}"
            assert sorted(page.locator(".name").all_inner_texts()) == sorted(NAMES)
            assert page.locator("img").count() == 1
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.evaluate(DROP, ["drop", [*b"no image"]])
        page.get_by_text("it is empty or not an image").wait_for()
        assert page.locator("#result").is_hidden()

        # A detector's answer, with a box whose place is known.
        preview = server.post(encoded(200, 100), preview="1").json()["preview"]
        found = {"boxes": [[50, 20, 150, 60]], "labels": NAMES[:1], "confidences": [0.5]}
        page.route("**/predict", lambda route: route.fulfill(json=found | {"preview": preview}))
        page.evaluate(DROP, ["drop", [0]])
        assert page.inner_text(".box") == NAMES[0]
        page.locator("img").evaluate("image => image.decode()")
        image, box = (page.locator(name).bounding_box() for name in ("img", ".box"))
        place = [box["x"] - image["x"], box["y"] - image["y"], box["width"], box["height"]]
        assert np.array(place) * 200 / image["width"] == pytest.approx([50, 20, 100, 40], abs=0.5)

        page.get_by_role("link", name="API").click()
        page.get_by_role("heading", name="POST /predict").wait_for()
        assert "list of Candidate" in page.inner_text("body")
