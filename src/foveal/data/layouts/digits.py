"""The 1,797 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, UCI, 1998)."""

import numpy as np

from foveal.data.builtin import write_class_folders
from foveal.data.samples import LabelledSamples
from foveal.data.splits import cut_validation
from foveal.data.stores.arrays import ImageArray

DIGITS = "builtin:digits"

write_split = write_class_folders


def read_digits() -> dict[str, LabelledSamples]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    samples = LabelledSamples.named(ImageArray.of(DIGITS, pixels), [str(n) for n in digits.target])
    train, val = cut_validation(samples, share=0.2)
    return {"train": train, "val": val}
