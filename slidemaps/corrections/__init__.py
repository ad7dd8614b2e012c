"""`teach`: supply user corrections to `models.finetuning`, and save the result."""
