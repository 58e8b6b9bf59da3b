"""Features, augmentation and losses: batched tensor functions that run on the training device."""
