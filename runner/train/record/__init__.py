"""What a run records of its steps: metrics, the loss plot, TensorBoard and Weights & Biases."""
