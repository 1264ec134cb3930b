"""An exported model behind Pillow and ONNX Runtime, and a plain FastAPI app on it.

`python -m benchmarks.frameworks.onnx_serving MODEL.onnx THREADS` prints the app's URL.
"""

import io
import json
import socket
import sys
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image


class Model:
    def __init__(self, path: str, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        metadata = json.loads(self.session.get_modelmeta().custom_metadata_map["onchip"])
        self.classes, self.how = metadata["classes"], metadata["preprocess"]
        self.size = self.how["width"], self.how["height"]

    def run(self, pixels: np.ndarray) -> np.ndarray:
        return self.session.run(None, {"pixels": np.atleast_3d(pixels)[None].astype("f4")})[0][0]

    def predict_array(self, frame: np.ndarray) -> dict[str, Any]:
        return self.predict(Image.fromarray(frame))

    def predict(self, image: Image.Image) -> dict[str, Any]:
        image.draft(None, self.size)
        mode = "L" if self.how["channels"] == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        width, height = image.size
        if self.how["fit"] == "crop":
            width = height = min(image.size)
        width, height = (side * self.how["crop_fraction"] for side in (width, height))
        left, top = (image.width - width) / 2, (image.height - height) / 2
        method = Image.Resampling[self.how["interpolation"].upper()]
        image = image.resize(self.size, method, (left, top, left + width, top + height))
        probabilities = self.run(np.asarray(image))
        best = int(probabilities.argmax())
        return {"label": self.classes[best]["name"], "confidence": float(probabilities[best])}


def serve(model: Model) -> None:
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.concurrency import run_in_threadpool
    from fastapi.responses import JSONResponse

    app = FastAPI()

    @app.post("/predict")
    async def predict(request: Request) -> JSONResponse:
        image = Image.open(io.BytesIO(await request.body()))
        return JSONResponse({"predictions": [await run_in_threadpool(model.predict, image)]})

    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run([listener])


if __name__ == "__main__":
    serve(Model(sys.argv[1], int(sys.argv[2])))
