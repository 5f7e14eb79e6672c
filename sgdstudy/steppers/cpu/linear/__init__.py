"""The CPU kernels for ridge and logistic regression."""
