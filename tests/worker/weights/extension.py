"""A worker extension, as a trainer would write one."""

from safetensors.torch import load_file


class Extension:
    def describe(self, greeting="hello"):
        return f"{greeting} from rank {self.rank} on {self.device.type}"

    def receive(self, path):
        self.model_runner.model.load_weights(weights=load_file(path).items())

    def fail(self):
        raise KeyError("rigged")

    def opaque(self):
        return object()


class Clashing:
    def sleep(self):
        pass
