"""The only code that reaches into private parts of Keras and TensorFlow."""
