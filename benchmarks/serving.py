"""`foveal serve` under 32 clients for a minute, against two servers that do not batch.

Each server is a process of its own on loopback. A client sends its next JPEG as soon as it has an
answer, and every answer is compared with `predict`'s. The default classifier trains for one step,
as its weights do not change the time.
"""

import argparse
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import combinations, count
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import foveal

TOP_K, TOLERANCE = 5, 1e-5
HEADERS = {"Content-Type": "multipart/form-data; boundary=end-of-the-image"}
FORM = (
    b'--end-of-the-image\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n'
    b"%b\r\n--end-of-the-image--\r\n"
)


def serve_plainly(run, port):
    """What one would write without `foveal serve`. The lock keeps passes from sharing cores."""
    import uvicorn
    from fastapi import FastAPI, UploadFile

    model, app, lock = foveal.load(run), FastAPI(), threading.Lock()

    @app.post("/predict")
    def predict(file: UploadFile):
        with lock:
            [answer] = model.predict(file.file.read(), top_k=TOP_K, unfamiliar=False)
        top = [{"label": label, "confidence": p} for label, p in answer.top]
        return {"label": answer.label, "confidence": answer.confidence, "top": top}

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


def write_photos(root):
    rng = np.random.default_rng(0)
    for number in range(60):
        (folder := root / "abcdef"[number % 6]).mkdir(parents=True, exist_ok=True)
        coarse = rng.integers(256, size=(24, 32, 3)) * rng.uniform(0.2, 1, 3)
        Image.fromarray(coarse.astype(np.uint8)).resize((512, 384)).save(folder / f"{number}.jpg")
    return root


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))


def post(connection, body):
    connection.request("POST", "/predict", body, HEADERS)
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        raise http.client.HTTPException(f"{response.status} {content[:200]}")
    return json.loads(content)


@contextmanager
def started(arguments, body):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, *map(str, arguments), "--port", str(port)]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), connect(port) as connection:
                    post(connection, body)
                    break
                time.sleep(0.2)
            yield psutil.Process(process.pid), port
        finally:
            process.terminate()


def difference(top, other):
    other = dict(other)
    return max(abs(confidence - other.get(label, 0)) for label, confidence in top)


def under_load(server, port, cases, clients, seconds):
    latencies, errors, differences, sizes = [], [], [], []

    def client(first):
        with connect(port) as connection:
            for turn in count(first):
                if (sent := time.perf_counter()) > began + seconds:
                    return
                body, expected = cases[turn % len(cases)]
                try:
                    answer = post(connection, body)
                except (OSError, http.client.HTTPException) as error:
                    errors.append(error)
                    connection.close()
                    continue
                latencies.append(time.perf_counter() - sent)
                top = [(each["label"], each["confidence"]) for each in answer["top"]]
                is_same = answer["label"] == expected.label
                differences.append(difference(top, expected.top) if is_same else 1)

    began, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        running = pool.map(client, range(clients))
        while time.perf_counter() < began + seconds:
            time.sleep(0.1)
            sizes.append(server.memory_info().rss / 1e6)
        list(running)
    return {
        "answers": len(latencies),
        "errors": errors,
        "differences": differences,
        "rate": len(latencies) / (time.perf_counter() - began),
        "cpu_ms": 1000 * (sum(server.cpu_times()[:2]) - cpu) / len(latencies),
        "latency_ms": 1000 * np.percentile(latencies, [50, 99]),
        "rss": [max(part) for part in np.array_split(sizes, 6)],
    }


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="a trained classifier, in place of --model")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--images", type=Path, help="a folder with JPEG files to send")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60, help="baselines get a third of it")
    parser.add_argument("--port", type=int, help="only be the plain server, on this port")
    options = parser.parse_args()
    if options.port:
        return serve_plainly(options.run, options.port)

    photos, run = write_photos(scratch / "photos"), options.run
    if run is None:
        model = {"model": options.model, "weights": "none", "image_size": options.image_size}
        # Calibration would flatten such a model's probabilities, and make all answers alike.
        fields = {"steps": 1, "batch_size": 8, "calibrate": False}
        run = foveal.train(**model, **fields, data=photos, out=scratch / "run").path
    paths = sorted((options.images or photos).rglob("*.jpg"))
    paths = paths[:: max(1, len(paths) // 60)]
    expected = foveal.load(run).predict(paths, top_k=TOP_K, unfamiliar=False)
    cases = [(FORM % path.read_bytes(), each) for path, each in zip(paths, expected, strict=True)]

    apart = np.mean([difference(a.top, b.top) > TOLERANCE for a, b in combinations(expected, 2)])
    print(f"{len(paths)} images; of two whose answers were swapped, {apart:.0%} would be noticed")

    ours = ["-m", "foveal", "serve", run]
    servers = {
        "foveal serve": (ours, options.seconds),
        "--batch-size 1": ([*ours, "--batch-size", 1], options.seconds / 3),
        "plain FastAPI": ([__file__, "--run", run], options.seconds / 3),
    }
    rates, is_sound = [], True
    for name, (arguments, seconds) in servers.items():
        with started(arguments, cases[0][0]) as (server, port):
            alone = under_load(server, port, cases, 1, 3)
            busy = under_load(server, port, cases, options.clients, seconds)
        errors, differences = (alone[key] + busy[key] for key in ("errors", "differences"))
        wrong, (median, slowest) = sum(d > TOLERANCE for d in differences), busy["latency_ms"]
        print(
            f"{name}: {busy['answers']:,} answers to {options.clients} clients in {seconds:.0f} s\n"
            f"  {len(errors)} errors{f', such as {errors[0]}' if errors else ''}; {wrong} answers "
            f"unlike predict's; probabilities differ by at most {max(differences):.1g}\n"
            f"  {busy['rate']:.1f} requests/s, {busy['cpu_ms']:.1f} ms of CPU for each\n"
            f"  latency {median:.0f} ms, 99th percentile {slowest:.0f} ms; "
            f"for a lone client {alone['latency_ms'][0]:.1f} ms\n"
            f"  peak RSS in each sixth of the time: {' '.join(f'{s:.0f}' for s in busy['rss'])} MB",
            flush=True,
        )
        rates.append(busy["rate"])
        is_sound &= not (errors or wrong)
    print(f"foveal serve: {rates[0] / max(rates[1:]):.2f}x the faster baseline's requests/s")
    return None if is_sound else "Some requests failed, or got other answers than predict's."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
