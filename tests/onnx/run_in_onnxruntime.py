"""Runs each NAME.onnx of a folder on each NAME.N.safetensors, and writes the outputs to NAME.N.out."""

import pathlib
import sys

import numpy
import onnxruntime
from safetensors.numpy import load_file, save_file


def main() -> None:
    for model in sorted(pathlib.Path(sys.argv[1]).glob("*.onnx")):
        try:
            session = onnxruntime.InferenceSession(model)
            for case in model.parent.glob(f"{model.stem}.*.safetensors"):
                inputs = load_file(case)
                outputs = session.run(
                    None, {given.name: inputs[str(i)] for i, given in enumerate(session.get_inputs())}
                )
                save_file({str(i): numpy.array(x, order="C") for i, x in enumerate(outputs)}, case.with_suffix(".out"))
        except Exception as error:
            print(f"{model.name}: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
