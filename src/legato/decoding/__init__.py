"""From network outputs to text, and from text to error rates."""
