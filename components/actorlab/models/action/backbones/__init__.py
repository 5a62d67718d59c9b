"""Networks that turn clips into feature maps."""
