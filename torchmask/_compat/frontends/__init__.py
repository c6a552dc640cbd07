"""The other ways into an operator: export, ONNX, jit, torch.func and tensor subclasses."""
