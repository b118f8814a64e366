"""The builder for `compiler="onnx"`. It uses only what `compile_gate.plugins` offers to every plugin."""
