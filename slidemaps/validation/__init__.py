"""`validate`: compare stored maps with annotations, diagnoses and other runs."""
