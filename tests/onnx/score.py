"""Prints onnxruntime's accuracy on the test set of an MNIST-style folder: score.py MODEL.onnx FOLDER"""

import gzip
import pathlib
import sys

import numpy
import onnxruntime


def main() -> None:
    model, folder = map(pathlib.Path, sys.argv[1:])
    images = numpy.frombuffer(gzip.decompress((folder / "t10k-images-idx3-ubyte.gz").read_bytes()), "u1", offset=16)
    labels = numpy.frombuffer(gzip.decompress((folder / "t10k-labels-idx1-ubyte.gz").read_bytes()), "u1", offset=8)
    (logits,) = onnxruntime.InferenceSession(model).run(None, {"pixels": images.reshape(-1, 28, 28).astype("f4")})
    print(f"{100 * (logits.argmax(1) == labels).mean():.2f}")


if __name__ == "__main__":
    main()
