"""Builds a golden case's weights from their names, and compares a model with its record."""

import json
import zlib

import numpy as np
import torch
from safetensors.torch import load_file

from tests.support import REPOSITORY


def drawn(name, shape, mean=0.0, std=1.0, **_):
    draws = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return torch.from_numpy(mean + std * draws).float()


class Golden:
    def __init__(self, name):
        path = REPOSITORY / "tests" / "goldens" / name
        self.manifest = json.loads(path.with_suffix(".json").read_text())
        self.stored = load_file(path.with_suffix(".safetensors"))
        self.config = self.manifest["config"]
        self.input = drawn("input", self.manifest["input"]["shape"])
        self.seen = {}

    def weights(self):
        return {
            key["name"]: drawn(**key) for key in self.manifest["keys"] if key["std"] is not None
        }

    def load(self, model):
        shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        assert shapes == {key["name"]: key["shape"] for key in self.manifest["keys"]}
        model.load_state_dict(self.weights(), strict=False)
        return model.eval()

    def watch(self, name, module, pick=lambda inputs, output: output):
        module.register_forward_hook(lambda _, *passed: self.seen.update({name: pick(*passed)}))

    def check(self, model, bound, gradient_bound):
        """Every stored tensor must have been seen. The loss, if any, is seen as "loss"."""
        for name, facts in self.manifest["tensors"].items():
            if name != "grad_norms":
                full = self.seen[name].detach().reshape(facts["full_shape"])
                found = full[tuple(slice(None, None, step) for step in facts["step"])]
                torch.testing.assert_close(
                    found, self.stored[name].float(), rtol=0, atol=bound, msg=name
                )
        if "grad_norms" in self.stored:
            self.seen["loss"].backward()
            names = [key["name"] for key in self.manifest["keys"] if key["kind"] == "parameter"]
            for name, expected in zip(names, self.stored["grad_norms"].tolist(), strict=True):
                gradient = model.get_parameter(name).grad
                vanishes = name in self.manifest["tensors"]["grad_norms"]["vanishing"]
                found = 0 if gradient is None else gradient.double().norm().item()
                assert abs(found - expected) <= (1e-5 if vanishes else gradient_bound * expected), (
                    name
                )

    def classify(self, model):
        self.watch("features", model.get_classifier(), lambda inputs, _: inputs[0])
        with torch.set_grad_enabled(self.manifest["loss"] is not None):
            self.seen["logits"] = model(self.input)
        if self.manifest["loss"]:
            labels = torch.tensor(self.manifest["loss"]["labels"])
            self.seen["loss"] = torch.nn.functional.cross_entropy(self.seen["logits"], labels)
