"""Fine-tuning of Hugging Face checkpoints. transformers holds their weights, and Legato runs them."""
