"""The TensorBoard tab."""
