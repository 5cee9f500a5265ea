"""`verify --against-processor`: stored documents beside what transformers makes of them."""
