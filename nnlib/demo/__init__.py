"""`python -m nnlib.demo` trains a small convolutional network on handwritten digits."""
