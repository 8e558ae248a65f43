"""The ROIs, strips, pass sizes and tiles of inference, which the torch and ONNX backends share.

It imports no torch. A function that takes `Any` works on arrays and on tensors, and does not branch on their
values, so that the ONNX export can trace it. Positions and sizes in pixels are (row, column) pairs.
"""
