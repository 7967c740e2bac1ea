"""What goes on inside a step: values by layer, time by part, and pictures of them."""
