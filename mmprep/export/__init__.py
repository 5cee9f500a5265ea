"""`export`: the transformers processor that prepares inputs as the data was encoded."""
