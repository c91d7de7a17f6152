"""Decode images, embed images and text with a PyTorch or ONNX model, and match local features."""
