"""Models in from Keras, and out to Keras and ONNX."""
