"""Fine-tune classification heads on stored embeddings. Never imports torch."""
