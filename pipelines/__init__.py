"""Where the images are, what goes in each batch, and the DALI graphs that render it."""
