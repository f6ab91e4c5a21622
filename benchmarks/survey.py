"""The time and memory of surveying a million files, against only listing them. Needs git."""

import io
import os
import subprocess
import tempfile
from pathlib import Path

from PIL import Image
from scaling import measure

# The last commit that took the first layout that matched, and looked at nothing else.
LISTING_ONLY = "1341138"
READ = """
import sys
sys.path.insert(0, sys.argv[1])
from foveal.config.task_choice import task_of_data
from foveal.data.reader import open_reader
from foveal.registry import get_spec
task = task_of_data(sys.argv[2], {})
open_reader(get_spec(task.name), {}, *task[2:]).splits(sys.argv[2])
"""


def write_names(folder, classes, each):
    """Hard links, so that a million names take no room."""
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "JPEG")
    for label in range(classes):
        (own := folder / f"n{label:08d}").mkdir(parents=True)
        (first := own / f"n{label:08d}_0.JPEG").write_bytes(picture.getvalue())
        for number in range(1, each):
            os.link(first, f"{own}/n{label:08d}_{number}.JPEG")


if __name__ == "__main__":
    repository = Path(__file__).parent.parent
    with tempfile.TemporaryDirectory() as scratch:
        command = ["git", "-C", repository, "archive", LISTING_ONLY, "src"]
        subprocess.run(["tar", "-xC", scratch], input=subprocess.check_output(command), check=True)
        sources = {"listing": Path(scratch, "src"), "survey": repository / "src"}
        write_names(data := Path(scratch, "million"), 1000, 1000)
        for when in ("first", "second"):
            found = {}
            for name, source in sources.items():
                runs = []
                for repeat in range(3):
                    os.environ["FOVEAL_CACHE"] = f"{scratch}/{name}{repeat}"
                    runs.append(measure("-c", READ, source, data))
                found[name] = min(runs)
            figures = (f"{name} {s:.1f} s, {mb:.0f} MB" for name, (s, mb) in found.items())
            ratio = found["survey"][0] / found["listing"][0]
            print(f"{when} time: {'; '.join(figures)}; {ratio:.2f}x")
