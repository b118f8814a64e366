"""Where a command's process first compiles, by name alone: reading this file does not import torch."""

# For each module, the function whose first call means that compiled code is about to run.
COMPILED_CODE = {"torch._dynamo.convert_frame": "_compile", "torch._inductor.package": "load_package"}
# The module with `set_stance`, which every use of torch.compile imports.
STANCE = "torch._dynamo"
