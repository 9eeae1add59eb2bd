"""One rank's model, passes and gradients."""
