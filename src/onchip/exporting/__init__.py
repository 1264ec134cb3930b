"""Writes models as ONNX, LiteRT and Keras files, and checks each in its own runtime."""
